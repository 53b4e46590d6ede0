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

  /// Both chunks start at `channel` of a head in `row`, so they share their angles. The results are not rounded.
  /// The whole warp must call it.
  __device__ __forceinline__ void apply(Chunk& q, Chunk& k, int64_t row, int channel) const {
    if (q_gain != nullptr) {
      normalize_head(q, q_gain + channel);
      normalize_head(k, k_gain + channel);
    }
    if (pairs == 0) return;
    const bool is_first = channel < pairs;
    const bool turns = channel < 2 * pairs;
    const int partner = static_cast<int>(threadIdx.x % kWarpSize) + (turns ? (is_first ? pairs : -pairs) / kChunk : 0);
    const auto* table =
        reinterpret_cast<const float4*>(rotation + 2 * (row * pairs + (is_first ? channel : channel - pairs)));
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float4 two = turns ? table[i / 2] : make_float4(1, 0, 1, 0);
      const auto turn = [&](float& value, float cosine, float sine) {
        value = fmaf(shuffle_from(value, partner), is_first ? -sine : sine, value * cosine);
      };
      turn(q[i], two.x, two.y), turn(q[i + 1], two.z, two.w);
      turn(k[i], two.x, two.y), turn(k[i + 1], two.z, two.w);
    }
  }

 private:
  __device__ __forceinline__ void normalize_head(Chunk& chunk, const float* gain) const {
    const float squares = reduce_lanes<Sum>(sum_of_squares(chunk), head_dim / kChunk);
    const float inverse_rms = rsqrtf(__fdividef(squares, head_dim) + eps);
    const Chunk gains = load_f32_chunk(gain);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = normalize(chunk[i], inverse_rms, gains[i], KeepF32{});
  }
};

}  // namespace halfbyte::kernels
