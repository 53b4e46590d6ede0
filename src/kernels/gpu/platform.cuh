// All that generic kernels need from the hardware. Another vendor's GPU needs only another header here.
#pragma once

#ifdef __HIP_PLATFORM_AMD__
#include "kernels/gpu/hip/platform.cuh"
#else
#include "kernels/gpu/platform_cuda.cuh"
#endif

namespace halfbyte::kernels {

/// The threads that shuffle together, on every GPU. A wavefront of 64 holds two warps, which exchange nothing; they
/// may branch apart, but not around a barrier.
constexpr int kWarpSize = 32;

__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

/// `RoundToBf16` through `pack_bf16`.
struct DeviceRoundToBf16 {
  __device__ __forceinline__ float operator()(float value) const { return __uint_as_float(pack_bf16(0, value)); }
};

}  // namespace halfbyte::kernels
