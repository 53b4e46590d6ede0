// Reductions in a fixed order. Every thread gets the result, and every thread of the warp or block must call them.
#pragma once

#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels {

struct Sum {
  static constexpr float kIdentity = 0;
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

struct Amax {
  static constexpr float kIdentity = 0;
  __device__ __forceinline__ float operator()(float a, float b) const { return device_grow_amax(a, b); }
};

struct Max {
  static constexpr float kIdentity = -INFINITY;
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each aligned group of `lanes` lanes, a power of two.
template <class Combine>
__device__ __forceinline__ float reduce_lanes(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) value = Combine{}(value, shuffle_xor(value, mask));
  }
  return value;
}

/// Over a block of whole warps. A barrier must lie between two calls with the same `Combine`.
template <class Combine>
__device__ __forceinline__ float reduce_block(float value) {
  __shared__ float partials[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = reduce_lanes<Combine>(value);
  if (lane == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return reduce_lanes<Combine>(lane < blockDim.x / kWarpSize ? partials[lane] : Combine::kIdentity);
}

}  // namespace halfbyte::kernels
