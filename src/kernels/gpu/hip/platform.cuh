// platform_cuda.cuh's functions for AMD's GPUs. Conversions are the shared formulas, since the GPUs' own instructions
// differ: CDNA3's FP8 is the FNUZ kind, and not every GPU rounds to bf16.
#pragma once

#include <hip/hip_runtime.h>

#include "kernels/recipes.h"

#ifndef __grid_constant__
#define __grid_constant__  // a kernel's arguments are always read in place
#endif

namespace halfbyte::kernels {

/// `value` of lane `lane` of the caller's own 32, whether a wavefront has 32 lanes or 64.
template <class Value>
__device__ __forceinline__ Value shuffle_from(Value value, int lane) {
  static_assert(sizeof(Value) % sizeof(int) == 0);
  const int source = static_cast<int>(__lane_id() & 32U) | (lane & 31);
  int words[sizeof(Value) / sizeof(int)];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(source * 4, word);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int lane_mask) {
  return shuffle_from(value, static_cast<int>(__lane_id()) ^ lane_mask);
}

__device__ __forceinline__ uint32_t ballot(bool holds) {
  uint32_t bits = holds ? 1U << __lane_id() % 32 : 0;
  for (int mask = 1; mask < 32; mask *= 2) bits |= shuffle_xor(bits, mask);
  return bits;
}

/// Orders global memory too, as CUDA's barrier does and some kernels need. Some releases of HIP ask that only of LDS.
__device__ __forceinline__ void synchronize_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#define __syncthreads ::halfbyte::kernels::synchronize_block

/// Kernels on one stream never overlap here.
__device__ __forceinline__ void await_earlier_kernels() {}

__device__ __forceinline__ void prefetch_to_l2(const void* /*address*/) {}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  return encode_bf16(low) | uint32_t{encode_bf16(high)} << 16;
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  return encode_f16(low) | uint32_t{encode_f16(high)} << 16;
}
__device__ __forceinline__ float2 unpack_f16(uint32_t pair) {
  return make_float2(decode_f16(static_cast<uint16_t>(pair)), decode_f16(static_cast<uint16_t>(pair >> 16)));
}

__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  return pack_bf16(from_bits(a << 16) * from_bits(b << 16), from_bits(a & 0xFFFF0000U) * from_bits(b & 0xFFFF0000U));
}
__device__ __forceinline__ uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
  return pack_bf16(from_bits(a << 16) + from_bits(b << 16), from_bits(a & 0xFFFF0000U) + from_bits(b & 0xFFFF0000U));
}

__device__ __forceinline__ uint32_t pack_low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return (a & 0xFFU) | (b & 0xFFU) << 8 | (c & 0xFFU) << 16 | d << 24;
}

__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  return pack_low_bytes(encode_e4m3(a), encode_e4m3(b), encode_e4m3(c), encode_e4m3(d));
}

__device__ __forceinline__ float device_grow_amax(float amax, float value) { return grow_amax(amax, value); }

}  // namespace halfbyte::kernels
