// A language model's speed and quality.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "runtime/language/resident_model.h"

namespace halfbyte::jobs {

struct BenchSettings {
  int64_t prompt_tokens = 512;
  int64_t new_tokens = 128;
  int64_t repeats = 3;
  int64_t batch = 1;
  /// Every step verifies so many: the draft head's, or else repeats of the last token, which show only the cost.
  int64_t drafts = 0;
};

/// Times `batch` prompts of random ids and then greedy decoding of them together, as `generate` runs them. Reports
/// the memory used, and the median rates of the repeats that follow a warm-up, summed over the sequences.
Json bench(runtime::ResidentModel& resident, const BenchSettings& settings = {}, const Progress& progress = {});

/// Sums of `RowScore`s.
struct ScoreSum {
  double surprise = 0;
  double reference_surprise = 0;
  double divergence = 0;
  double agreements = 0;

  /// The logits are on the context's device, and the reference's may be absent. Throws if any is not finite.
  void add(Context& ctx, const Tensor& logits, std::span<const int32_t> targets, const Tensor& reference_logits);
};

/// How many rows of logits to hold at once.
int64_t scored_rows(const Context& ctx);

struct PerplexitySettings {
  int64_t context = 0;                  ///< tokens in a window; 0 for 2048, or the model's limit if that is lower
  std::optional<int32_t> opening_id{};  ///< stands for each window's first token, for models that expect one
};

/// Scores every token but the first, in windows that do not overlap and each start with an empty cache.
///
/// Reports `perplexity`, `tokens`, `context`, `run` and `kl`, which is null without a reference. With one, `kl` is the
/// mean of KL(reference || model) in nats, and `reference_perplexity`, `top_token_agreement` and `reference_run`
/// follow.
Json perplexity(runtime::ResidentModel& model, std::span<const int32_t> ids, const PerplexitySettings& settings = {},
                runtime::ResidentModel* reference = nullptr, const Progress& progress = {});

}  // namespace halfbyte::jobs
