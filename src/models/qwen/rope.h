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

/// RoPE from either spelling of a config: `rope_parameters`, or `rope_theta` with `rope_scaling`.
/// Knows the kinds `default`, `llama3` and `yarn`, and refuses the others. If `is_partial`, it turns the first
/// `partial_rotary_factor` of a head, a quarter by default. Text has one position on all axes, so `mrope_*` is ignored.
Rope read_rope(const Json& config, int64_t head_dim, int64_t max_positions, bool is_partial = false);

}  // namespace halfbyte::models::qwen
