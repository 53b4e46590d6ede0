// A model's generation_config.json, with transformers' meanings and defaults.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "halfbyte/sampling.h"
#include "runtime/language/continuation.h"

namespace halfbyte::jobs {

using runtime::GenerateSettings;

/// The choices over the model's own settings, which are config.json's if it has no generation_config.json. A model that
/// does not ask for sampling is greedy until the user sets a temperature, top-k, top-p or min-p. Throws for a setting
/// that cannot be served, such as beams. Unlike transformers, it sets no limit of 20 tokens. `overrides` is a JSON
/// object of keys that replace the file's, or empty.
GenerateSettings generate_settings(const runtime::ResidentModel& model, const Sampling& choices = {},
                                   std::optional<int64_t> max_tokens = {}, const std::string& overrides = "");

}  // namespace halfbyte::jobs
