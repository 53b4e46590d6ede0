#pragma once

#include <cstdint>
#include <string_view>

#include "core/tensor.h"

namespace halfbyte {

/// Counter-based random numbers (SplitMix64): draw `index` depends on the seed and the index alone, so any number of
/// threads gives the same values.
class Random {
 public:
  explicit Random(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

  /// An independent sequence, such as one per tensor name.
  Random fork(std::string_view name) const;

  uint64_t bits(uint64_t index) const { return mix(key_ + (index + 1) * kGoldenRatio); }
  /// Uniform in [0, 1).
  double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }
  /// Standard normal.
  float normal(uint64_t index) const;
  /// A host f32 tensor of draws 0, 1, ... times `deviation`.
  Tensor normal_tensor(Shape shape, float deviation = 1) const;

 private:
  static constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15ULL;

  static uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBULL;
    return value ^ (value >> 31);
  }

  uint64_t key_;
};

}  // namespace halfbyte
