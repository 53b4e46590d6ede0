// What generic kernels need from NVIDIA's hardware. hip/platform.cuh has the same functions for AMD's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include "kernels/recipes.h"

namespace halfbyte::kernels {

/// Every thread of the warp must call it.
template <class Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, lane_mask);
}

template <class Value>
__device__ __forceinline__ Value shuffle_from(Value value, int lane) {
  return __shfl_sync(0xFFFFFFFFU, value, lane);
}

/// Bit l is lane l's `holds`.
__device__ __forceinline__ uint32_t ballot(bool holds) { return __ballot_sync(0xFFFFFFFFU, holds); }

/// Where the hardware allows, a kernel starts before the one ahead of it has ended. Until this call it may read
/// weights, and touch no other global memory. Every kernel calls it.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Two bf16 in a word, `low` first in memory.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

/// Likewise f16.
__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}
__device__ __forceinline__ float2 unpack_f16(uint32_t pair) {
  return __half22float2(*reinterpret_cast<const __half2*>(&pair));
}

/// Each result equals the f32 result rounded to bf16, so these stand in for the shared formulas bit for bit.
__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product =
      __hmul2_rn(*reinterpret_cast<const __nv_bfloat162*>(&a), *reinterpret_cast<const __nv_bfloat162*>(&b));
  return *reinterpret_cast<const uint32_t*>(&product);
}
__device__ __forceinline__ uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 sum =
      __hadd2_rn(*reinterpret_cast<const __nv_bfloat162*>(&a), *reinterpret_cast<const __nv_bfloat162*>(&b));
  return *reinterpret_cast<const uint32_t*>(&sum);
}

/// `encode_e4m3` of four values, the first in the low byte.
__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  return __nv_fp8x4_e4m3(make_float4(a, b, c, d)).__x;
#else
  return encode_e4m3(a) | encode_e4m3(b) << 8 | encode_e4m3(c) << 16 | encode_e4m3(d) << 24;
#endif
}

/// The low byte of each, the first lowest.
__device__ __forceinline__ uint32_t pack_low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

/// `grow_amax` in one instruction.
__device__ __forceinline__ float device_grow_amax(float amax, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
  return amax;
}

}  // namespace halfbyte::kernels
