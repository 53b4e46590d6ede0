#pragma once

#include "kernels/gpu/delta_view.cuh"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/delta_net.h"

namespace halfbyte::kernels::sm80 {

/// The convolution of one 16-byte piece of a row. `kLanes` neighbouring lanes hold a head.
class PieceFilter {
 public:
  static constexpr int kCols = 8;
  static constexpr int kLanes = kDeltaHeadDim / kCols;

  __device__ PieceFilter(const DeltaView& view, int col) : view_(view), col_(col) {
#pragma unroll
    for (int i = 0; i < kDeltaTaps * 2; ++i) {
      *reinterpret_cast<float4*>(&taps_[i / 2][i % 2 * 4]) =
          *reinterpret_cast<const float4*>(view.filters + i / 2 * view.sizes.channels() + col + i % 2 * 4);
    }
  }

  __device__ uint4 input(int row) const { return *reinterpret_cast<const uint4*>(view_.qkv.at<uint16_t>(row, col_)); }
  __device__ uint4* slot(int sequence, int position) const {
    return reinterpret_cast<uint4*>(view_.history.at<uint16_t>(sequence * kDeltaTaps + position % kDeltaTaps, col_));
  }
  __device__ uint4 remembered(int sequence, int position) const {
    return position < 0 ? uint4{} : *slot(sequence, position);
  }

  /// q, k or v from `kDeltaTaps` pieces, the oldest first. The whole warp must call it.
  __device__ __forceinline__ uint4 operator()(const uint4* window) const {
    float sums[kCols] = {};
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      const uint32_t pairs[] = {window[tap].x, window[tap].y, window[tap].z, window[tap].w};
#pragma unroll
      for (int i = 0; i < kCols; ++i)
        sums[i] = fmaf(taps_[tap][i], i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]), sums[i]);
    }
    float squares = 0;
#pragma unroll
    for (float& sum : sums) {
      sum = silu(sum);
      squares = fmaf(sum, sum, squares);
    }
    squares = reduce_lanes<Sum>(squares, kLanes);
    const float unit = col_ < 2 * view_.sizes.key_channels() ? rsqrtf(squares + kDeltaNormEps) : 1;
    const auto pair = [&](int i) { return pack_bf16(sums[i] * unit, sums[i + 1] * unit); };
    return make_uint4(pair(0), pair(2), pair(4), pair(6));
  }

 private:
  const DeltaView& view_;
  int col_;
  alignas(16) float taps_[kDeltaTaps][kCols];
};

}  // namespace halfbyte::kernels::sm80
