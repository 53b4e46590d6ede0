// What the tensor-core kernels of indexed attention share. They serve DeepSeek-V4's own sizes.
#pragma once

#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/indexed_formulas.h"

namespace halfbyte::kernels::sparse {

constexpr int kWidth = 512;
constexpr int kPairs = 32;
constexpr float kLog2E = 1.44269504F;
constexpr float kLowestScore = -1e30F;

/// Two neighbouring values turned by the (cos, sin) in `angle`, as a pair of bf16.
__device__ __forceinline__ uint32_t turn_to_bf16(float even, float odd, float2 angle) {
  return pack_bf16(turn_value(even, odd, false, angle.x, angle.y), turn_value(odd, even, true, angle.x, angle.y));
}

/// Brings a head's products to base 2. The norm's factor goes here, so q is rounded again only where it is turned.
__device__ __forceinline__ float score_scale(float squares, bool normalizes, float eps) {
  return kLog2E * rsqrtf(normalizes ? fmaxf(squares + kWidth * eps, 1e-30F) : kWidth);
}

/// Eight E4M3 values times the E8M0 in the low byte of `scale`, exactly, in bf16.
__device__ __forceinline__ uint4 widen_fp8(uint2 bytes, uint32_t scale) {
  const uint32_t both = __byte_perm(decode_e8m0_pair(scale, 0), 0, 0x1010);
  const auto pair = [&](uint32_t four, int half) { return multiply_bf16_pairs(decode_e4m3_pair(four, half), both); };
  return make_uint4(pair(bytes.x, 0), pair(bytes.x, 1), pair(bytes.y, 0), pair(bytes.y, 1));
}

/// Columns `col` to `col` + 7 of an FP8 row, in bf16.
__device__ __forceinline__ uint4 load_fp8_piece(const PagesView& pages, int row, int col) {
  const uint8_t* values = pages.values(row);
  if (col < pages.fp8_width)
    return widen_fp8(*reinterpret_cast<const uint2*>(values + col), pages.scales(row)[col / kFp8RowBlock]);
  const auto* halves = reinterpret_cast<const uint2*>(values + 2 * col - pages.fp8_width);
  return make_uint4(halves[0].x, halves[0].y, halves[1].x, halves[1].y);
}

}  // namespace halfbyte::kernels::sparse
