// What the delta net's driver asks of one instruction set. routines.h explains the split.
#pragma once

#include "kernels/cpu/routines.h"

namespace halfbyte::kernels::cpu {

/// One row of the convolution. Heads are whole tiles.
struct ConvolveArgs {
  const void* const* sources;  ///< for each tap, a row or null
  int64_t taps;
  const float* filters;
  DType dtype;
  int64_t channels;
  int64_t normalized_channels;
  int64_t key_dim;
  float eps;
  void* out;
};

/// One row of one value head. Heads are whole tiles.
struct DeltaRowArgs {
  const void* q;
  const void* k;
  const void* v;
  void* out;
  DType dtype;
  int64_t key_dim;
  int64_t value_dim;
  float strength;
  float log_decay;
  const float* before;  ///< the matrix
  float* after;         ///< it may be the same
};

struct DeltaRoutines {
  /// Scratch holds `channels` floats.
  void (*convolve_row)(const ConvolveArgs& args, float* scratch);
  /// Scratch holds `2 * key_dim` floats.
  void (*advance_row)(const DeltaRowArgs& args, float* scratch);
};

namespace portable {
extern const DeltaRoutines kDeltaRoutines;
}
namespace avx2 {
extern const DeltaRoutines kDeltaRoutines;
}
namespace avx512 {
extern const DeltaRoutines kDeltaRoutines;
}

}  // namespace halfbyte::kernels::cpu
