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

struct Yarn {
  double factor;
  double trained_length;
  double beta_fast;
  double beta_slow;
  bool truncate;  ///< the ramp's ends are rounded outwards to whole pairs
};

/// theta^(-2i / channels) for each pair i.
std::vector<float> rope_frequencies(double theta, int64_t channels);

/// Divides the low frequencies by YaRN's factor, keeps the high ones, and blends those between.
void slow_by_yarn(std::vector<float>& frequencies, double theta, const Yarn& yarn);

/// RoPE over `channels` from either spelling of a config: `rope_parameters`, or `rope_theta` with `rope_scaling`.
/// Knows the kinds `default`, `llama3` and `yarn`, and refuses the others.
Rope read_rope(const Json& config, int64_t channels, int64_t max_positions);

}  // namespace halfbyte::models::qwen
