#pragma once

#include <bit>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// A `HeadTransform` of heads that are spread over neighbouring lanes, one chunk each.
struct HeadTransformView {
  const float* q_gain;
  const float* k_gain;
  const float* rotation;
  float eps;
  int pairs;
  int head_dim;

  HeadTransformView(const HeadTransform& transform, int64_t head_dim)
      : q_gain(transform.q_gain.data<float>()),
        k_gain(transform.k_gain.data<float>()),
        rotation(transform.rotation.data<float>()),
        eps(transform.eps),
        pairs(static_cast<int>(transform.rotation.cols() / 2)),
        head_dim(static_cast<int>(head_dim)) {}

  /// True if `apply` can take these operands.
  static bool fits(const Heads& heads, const HeadTransform& transform) {
    return heads.head_dim >= kChunk && std::has_single_bit(static_cast<uint64_t>(heads.head_dim)) &&
           transform.rotation.cols() / 2 % kChunk == 0 && is_aligned(heads.q) && is_aligned(heads.k) &&
           is_aligned(transform.q_gain) && is_aligned(transform.k_gain) && is_aligned(transform.rotation);
  }

  /// `chunk` starts at `channel` of a head in `row`. The result is not rounded. The whole warp must call it.
  __device__ __forceinline__ Chunk apply(Chunk chunk, const float* gain, int64_t row, int channel) const {
    if (gain != nullptr) {
      const float inverse_rms = 1 / sqrtf(reduce_lanes<Sum>(sum_of_squares(chunk), head_dim / kChunk) / head_dim + eps);
      const Chunk gains = load_f32_chunk(gain + channel);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk[i] = normalize(chunk[i], inverse_rms, gains[i], KeepF32{});
    }
    if (pairs == 0) return chunk;
    const bool is_first = channel < pairs;
    const bool turns = channel < 2 * pairs;
    const int partner = static_cast<int>(threadIdx.x % kWarpSize) + (turns ? (is_first ? pairs : -pairs) / kChunk : 0);
    const auto* table =
        reinterpret_cast<const float4*>(rotation + 2 * (row * pairs + (is_first ? channel : channel - pairs)));
    const float sign = is_first ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float4 turn = turns ? table[i / 2] : make_float4(1, 0, 1, 0);
      chunk[i] = fmaf(sign * shuffle_from(chunk[i], partner), turn.y, chunk[i] * turn.x);
      chunk[i + 1] = fmaf(sign * shuffle_from(chunk[i + 1], partner), turn.w, chunk[i + 1] * turn.z);
    }
    return chunk;
  }
};

}  // namespace halfbyte::kernels
