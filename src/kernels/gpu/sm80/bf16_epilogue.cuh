// `swiglu` and `add_gated` on packed bf16, with their bits.
#pragma once

#include "kernels/gpu/epilogue.cuh"

namespace halfbyte::kernels {

__device__ __forceinline__ uint32_t swiglu_pair(uint32_t gates, uint32_t values) {
  return multiply_bf16_pairs(pack_bf16(silu(low_bf16(gates)), silu(high_bf16(gates))), values);
}

__device__ __forceinline__ uint4 swiglu_of_eight(uint4 gates, uint4 values) {
  return make_uint4(swiglu_pair(gates.x, values.x), swiglu_pair(gates.y, values.y), swiglu_pair(gates.z, values.z),
                    swiglu_pair(gates.w, values.w));
}

__device__ __forceinline__ uint4 add_gated_eight(uint4 bases, uint4 gates, uint4 y) {
  const auto pair = [](uint32_t base, uint32_t gate, uint32_t value) {
    return add_bf16_pairs(base, multiply_bf16_pairs(gate, value));
  };
  return make_uint4(pair(bases.x, gates.x, y.x), pair(bases.y, gates.y, y.y), pair(bases.z, gates.z, y.z),
                    pair(bases.w, gates.w, y.w));
}

}  // namespace halfbyte::kernels
