#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace halfbyte::nn {

std::vector<float> rope_frequencies(double theta, int64_t channels) {
  std::vector<float> frequencies;
  // In f32, as the models were trained: at position 100,000 a last bit of a frequency is visible in the angle.
  for (int64_t i = 0; i < channels; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(channels);
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }
  return frequencies;
}

float slowed_frequency(float frequency, double share, double factor) {
  share = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - share + share / factor));
}

void slow_by_yarn(std::vector<float>& frequencies, double theta, const Yarn& yarn) {
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(yarn.trained_length / (2 * std::numbers::pi * turns)) / std::log(theta);
  };
  double first = pair_with(yarn.beta_fast);
  double last = pair_with(yarn.beta_slow);
  if (yarn.truncate) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = last == first ? 1e-3 : last - first;
  for (size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] = slowed_frequency(frequencies[i], (static_cast<double>(i) - first) / width, yarn.factor);
}

}  // namespace halfbyte::nn
