#pragma once

#include "kernels/gpu/platform.cuh"
#include "kernels/sparse_formulas.h"

namespace halfbyte::kernels {

/// Two neighbouring values turned by the (cos, sin) in `angle`, as a pair of bf16.
__device__ __forceinline__ uint32_t turn_to_bf16(float even, float odd, float2 angle) {
  return pack_bf16(turn_value(even, odd, false, angle.x, angle.y), turn_value(odd, even, true, angle.x, angle.y));
}

__device__ __forceinline__ uint32_t turn_bf16_pair(uint32_t pair, float2 angle) {
  return turn_to_bf16(low_bf16(pair), high_bf16(pair), angle);
}

}  // namespace halfbyte::kernels
