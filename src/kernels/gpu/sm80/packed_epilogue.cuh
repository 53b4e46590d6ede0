// `swiglu` and `add_gated` on packed 16-bit floats, with their bits.
#pragma once

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/halves.cuh"

namespace halfbyte::kernels {

template <DType kType = DType::bf16>
__device__ __forceinline__ uint32_t swiglu_pair(uint32_t gates, uint32_t values) {
  const float2 two = unpack_halves<kType>(gates);
  const uint32_t activated = pack_halves<kType>(silu(two.x), silu(two.y));
  if constexpr (kType == DType::bf16) return multiply_bf16_pairs(activated, values);
  const float2 a = unpack_f16(activated), b = unpack_f16(values);
  return pack_f16(a.x * b.x, a.y * b.y);
}

template <DType kType = DType::bf16>
__device__ __forceinline__ uint4 swiglu_of_eight(uint4 gates, uint4 values) {
  return make_uint4(swiglu_pair<kType>(gates.x, values.x), swiglu_pair<kType>(gates.y, values.y),
                    swiglu_pair<kType>(gates.z, values.z), swiglu_pair<kType>(gates.w, values.w));
}

/// A residual in f16 has no gate.
template <DType kType = DType::bf16>
__device__ __forceinline__ uint4 add_gated_eight(uint4 bases, uint4 gates, uint4 y) {
  const auto pair = [](uint32_t base, uint32_t gate, uint32_t value) {
    if constexpr (kType == DType::bf16) return add_bf16_pairs(base, multiply_bf16_pairs(gate, value));
    const float2 a = unpack_f16(base), b = unpack_f16(value);
    return pack_f16(a.x + b.x, a.y + b.y);
  };
  return make_uint4(pair(bases.x, gates.x, y.x), pair(bases.y, gates.y, y.y), pair(bases.z, gates.z, y.z),
                    pair(bases.w, gates.w, y.w));
}

}  // namespace halfbyte::kernels
