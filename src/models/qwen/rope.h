#pragma once

#include <cstdint>
#include <vector>

#include "core/json.h"

namespace halfbyte::models::qwen {

/// Channel pair i turns by position * frequencies[i], and is then scaled by `amplitude`.
struct Rope {
  std::vector<float> frequencies;
  float amplitude = 1;
  int64_t max_positions = 0;  ///< the config's, or more where YaRN stretches the model
};

/// RoPE over `channels` from either spelling of a config: `rope_parameters`, or `rope_theta` with `rope_scaling`.
/// Knows the kinds `default`, `llama3` and `yarn`, and refuses the others.
Rope read_rope(const Json& config, int64_t channels, int64_t max_positions);

}  // namespace halfbyte::models::qwen
