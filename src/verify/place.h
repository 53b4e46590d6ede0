// The smallest group of values whose error is judged.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace halfbyte::verify {

constexpr int64_t kBlock = 16;

/// One scale block of one row, with that row's mean square for each column.
struct Place {
  const float *actual, *expected, *noisy;
  const double* usual = nullptr;

  bool is_finite() const {
    using Four = float __attribute__((vector_size(16)));
    Four zeros{};  // or NaN
    for (int i = 0; i < kBlock; i += 4) {
      const auto four_of = [i](const float* values) {
        return Four{values[i], values[i + 1], values[i + 2], values[i + 3]};
      };
      zeros += 0 * four_of(actual) + 0 * four_of(expected) + 0 * four_of(noisy);
    }
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }

  bool counts(int64_t i) const { return std::isfinite(actual[i]) && std::isfinite(expected[i]); }

  int64_t first_with_error(double size) const {
    int64_t i = 0;
    while (i + 1 < kBlock && std::abs(double{actual[i]} - expected[i]) != size) ++i;
    return i;
  }
};

class PlaceCopy {
 public:
  /// The first `count` columns of `place`, with zeros for the others and for those that are not finite.
  Place of(const Place& place, int64_t count) {
    *this = {};
    for (int64_t i = 0; i < count; ++i) {
      if (!place.counts(i)) continue;
      actual_[i] = place.actual[i], expected_[i] = place.expected[i], usual_[i] = place.usual[i];
      noisy_[i] = std::isfinite(place.noisy[i]) ? place.noisy[i] : place.expected[i];
    }
    return {actual_.data(), expected_.data(), noisy_.data(), usual_.data()};
  }

 private:
  std::array<float, kBlock> actual_{}, expected_{}, noisy_{};
  std::array<double, kBlock> usual_{};
};

}  // namespace halfbyte::verify
