// A model's generation_config.json, with transformers' meanings and defaults.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "halfbyte/sampling.h"
#include "runtime/language/logit_rules.h"
#include "runtime/language/resident_model.h"
#include "runtime/language/token_sampler.h"

namespace halfbyte::jobs {

struct GenerateSettings {
  runtime::SamplerSettings sampling{};
  int64_t max_tokens = INT64_MAX;
  std::vector<int32_t> stop_ids{};
  runtime::LogitRules rules{};
  int64_t max_length = INT64_MAX;  ///< with the prompt
  double max_seconds = std::numeric_limits<double>::infinity();
  std::vector<std::string> stop_strings{};  ///< for the caller to watch, who has the tokenizer
};

/// The choices over the model's own settings, which are config.json's if it has no generation_config.json. A model that
/// does not ask for sampling is greedy until the user sets a temperature, top-k or top-p. Throws for a setting that
/// cannot be served, such as beams. Unlike transformers, it sets no limit of 20 tokens.
/// `overrides` is a JSON object of keys that replace the file's, or empty.
GenerateSettings generate_settings(const runtime::ResidentModel& model, const Sampling& choices = {},
                                   std::optional<int64_t> max_tokens = {}, const std::string& overrides = "");

}  // namespace halfbyte::jobs
