// What the delta net's driver asks of one instruction set. routines.h explains the split.
#pragma once

#include "kernels/cpu/routines.h"

namespace halfbyte::kernels::cpu {

/// Rows that the rule takes at once. The matrix is passed twice for each chunk, and the work inside one grows with
/// the square of this.
constexpr int64_t kDeltaChunk = 12;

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

/// Up to `kDeltaChunk` rows of one value head. Heads are whole tiles.
struct DeltaChunkArgs {
  Rows q;
  Rows k;
  Rows v;
  Rows out;
  int64_t rows;
  int64_t key_dim;
  int64_t value_dim;
  float strengths[kDeltaChunk];
  float log_decays[kDeltaChunk];
  float* matrix;
};

HB_HD constexpr int64_t delta_scratch_floats(int64_t key_dim, int64_t value_dim) {
  return kDeltaChunk * (3 * key_dim + value_dim + 2 * int64_t{kTileRows});
}

struct DeltaRoutines {
  /// Scratch holds `channels` floats.
  void (*convolve_row)(const ConvolveArgs& args, float* scratch);
  void (*advance_chunk)(const DeltaChunkArgs& args, float* scratch);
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
