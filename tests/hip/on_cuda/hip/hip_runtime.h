// A wavefront of 64 lanes, made of two of NVIDIA's warps.
#pragma once

#include <cuda_runtime.h>

__device__ __forceinline__ unsigned __lane_id() { return threadIdx.x % 64; }

/// The two warps are not in step, as the halves of a real wavefront are not once they branch apart. So a kernel that
/// reads a lane of the other half is stopped.
__device__ __forceinline__ int permute_wavefront(int address, int value) {
  const unsigned source = address / 4 % 64;
  if (source / 32 != __lane_id() / 32) __trap();
  return __shfl_sync(0xFFFFFFFFU, value, source % 32);
}
#define __builtin_amdgcn_ds_bpermute permute_wavefront

__device__ __forceinline__ void barrier_with_fences() { __syncthreads(); }
#define __builtin_amdgcn_s_barrier barrier_with_fences
#define __builtin_amdgcn_fence(order, scope)
