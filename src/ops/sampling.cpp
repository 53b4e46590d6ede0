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

Tensor score_rows(Context& ctx, const ScoredRows& scoring) {
  const Checks check(ctx, "score_rows");
  const int64_t rows = scoring.logits.rows(), vocabulary = scoring.logits.cols();
  HB_ASSERT(vocabulary > 0);
  check.matrix("logits", scoring.logits, DType::f32, rows, vocabulary);
  if (scoring.reference) check.matrix("reference", scoring.reference, DType::f32, rows, vocabulary);
  check.vector("targets", scoring.targets, DType::i32, rows);
  Tensor scores = ctx.empty({rows, kRowScoreFloats}, DType::f32);
  if (rows > 0) kernels::backend(ctx).score_rows(ctx, scoring, scores);
  return scores;
}

}  // namespace halfbyte::ops
