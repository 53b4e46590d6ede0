#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"
#include "core/gpu.h"

namespace halfbyte::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report this failure again
  fail("CUDA failed in ", action, ": ", cudaGetErrorString(status));
}

inline cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.get()); }

}  // namespace halfbyte::gpu
