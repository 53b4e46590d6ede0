#include "ops/sampling.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {

void choose_tokens(Context& ctx, const TokenChoice& choice) {
  constexpr int64_t kMostTokens = int64_t{1} << 24;  // so that the sum of their weights fits 64 bits
  const Checks check(ctx, "choose_tokens");
  const int64_t rows = choice.logits.rows();
  check.matrix("logits", choice.logits, DType::f32, rows, choice.logits.cols());
  require(choice.logits.cols() > 0 && choice.logits.cols() <= kMostTokens, "choose_tokens: a vocabulary has 1 to ",
          kMostTokens, " tokens, not ", choice.logits.cols());
  check.vector("settings", choice.settings, DType::u8, rows * int64_t{sizeof(SamplingRow)});
  check.vector("results", choice.results, DType::u8, rows * int64_t{sizeof(ChosenToken)});
  check.vector("ids", choice.ids, DType::i32, rows);
  if (choice.drafts) check.vector("drafts", choice.drafts, DType::i32, choice.drafts.size());
  if (rows > 0) kernels::backend(ctx).choose_tokens(ctx, choice);
}

}  // namespace halfbyte::ops
