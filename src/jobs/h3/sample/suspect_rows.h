#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace halfbyte::jobs {

/// Chooses the rows of one layer's input that the guard tries, by their `coarseness`. A coarse row need not err: its
/// outliers may carry the signal. So rows are tried again only when they are clearly coarser than what has passed.
class SuspectRows {
 public:
  static constexpr size_t kMost = 128;

  /// The coarsest rows that are still in doubt, which from now on count as passed.
  std::vector<int64_t> take(std::span<const float> coarseness);

 private:
  /// Twice the coarseness of normal values. Where many rows are above it and pass, it rises.
  float bar_ = 0.08F;
  std::map<int64_t, float> own_bars_;  ///< of the few rows above `bar_` that have passed
};

}  // namespace halfbyte::jobs
