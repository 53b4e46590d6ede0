// RoPE's frequencies: channel pair i turns by position * frequencies[i].
#pragma once

#include <cstdint>
#include <vector>

namespace halfbyte::nn {

/// theta^(-2i / channels) for each pair i.
std::vector<float> rope_frequencies(double theta, int64_t channels);

/// `frequency` with a share of it, held to 0 to 1, divided by `factor`.
float slowed_frequency(float frequency, double share, double factor);

struct Yarn {
  double factor;
  double trained_length;
  double beta_fast;
  double beta_slow;
  bool truncate;  ///< the ramp's ends are rounded outwards to whole pairs
};

/// Divides the low frequencies by YaRN's factor, keeps the high ones, and blends those between.
void slow_by_yarn(std::vector<float>& frequencies, double theta, const Yarn& yarn);

}  // namespace halfbyte::nn
