#pragma once

#include <cstdint>

#include "core/scalar.h"

namespace halfbyte {

/// Multiplies four values by [[1,1,1,-1],[1,1,-1,1],[1,-1,1,1],[-1,1,1,1]], with no normalisation.
HB_HD void hadamard4(float& a, float& b, float& c, float& d) {
  const float sum = (a + b) + (c + d);
  const float first = a;
  const float second = b;
  a = sum - 2 * d;
  b = sum - 2 * c;
  c = sum - 2 * second;
  d = sum - 2 * first;
}

/// Multiplies each run of `group` values, a power of 4, by the Kronecker power of `hadamard4` over sqrt(group).
/// That matrix is its own inverse. Unlike Sylvester's, its rows have equal sums, so a mean does not become a spike.
inline void rotate_groups(float* values, int64_t count, int64_t group) {
  float norm = 1;
  for (int64_t step = 1; step < group; step *= 4, norm /= 2) {
    for (int64_t begin = 0; begin < count; begin += 4 * step) {
      for (float* v = values + begin; v < values + begin + step; ++v)
        hadamard4(v[0], v[step], v[2 * step], v[3 * step]);
    }
  }
  for (int64_t i = 0; i < count; ++i) values[i] *= norm;
}

}  // namespace halfbyte
