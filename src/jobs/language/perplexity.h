#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "runtime/language/resident_model.h"

namespace halfbyte::jobs {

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
