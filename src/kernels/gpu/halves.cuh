// The two 16-bit floats under one set of names, for kernels that take either. A word holds a pair, the low one first in
// memory.
#pragma once

#include "core/dtype.h"
#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels {

template <DType kType>
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  return kType == DType::bf16 ? pack_bf16(low, high) : pack_f16(low, high);
}

template <DType kType>
__device__ __forceinline__ float2 unpack_halves(uint32_t pair) {
  return kType == DType::bf16 ? make_float2(low_bf16(pair), high_bf16(pair)) : unpack_f16(pair);
}

template <int kCount>
struct alignas(2 * kCount) PackedHalves {
  uint32_t pairs[kCount / 2];
};

/// In one access, so `address` is aligned to them all.
template <DType kType, int kCount>
__device__ __forceinline__ void load_halves(const void* address, float* values) {
  const auto packed = *static_cast<const PackedHalves<kCount>*>(address);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 two = unpack_halves<kType>(packed.pairs[i / 2]);
    values[i] = two.x, values[i + 1] = two.y;
  }
}

template <DType kType, int kCount>
__device__ __forceinline__ void store_halves(const float* values, void* address) {
  PackedHalves<kCount> packed;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) packed.pairs[i / 2] = pack_halves<kType>(values[i], values[i + 1]);
  *static_cast<PackedHalves<kCount>*>(address) = packed;
}

}  // namespace halfbyte::kernels
