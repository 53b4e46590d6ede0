// Stands in for HIP's runtime with CUDA's, so that the HIP build runs on an NVIDIA GPU. That GPU poses as a gfx942
// under ROCm 6.3, and keeps to its limits.
#pragma once

#include <cuda_runtime_api.h>

#define HIP_VERSION 60300000

#define hipDeviceSynchronize cudaDeviceSynchronize
#define hipErrorMemoryAllocation cudaErrorMemoryAllocation
#define hipError_t cudaError_t
#define hipEventCreateWithFlags cudaEventCreateWithFlags
#define hipEventDestroy cudaEventDestroy
#define hipEventDisableTiming cudaEventDisableTiming
#define hipEventRecord cudaEventRecord
#define hipEventSynchronize cudaEventSynchronize
#define hipEvent_t cudaEvent_t
#define hipFree cudaFree
#define hipGetDevice cudaGetDevice
#define hipGetDeviceCount cudaGetDeviceCount
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipHostRegister cudaHostRegister
#define hipHostRegisterPortable cudaHostRegisterPortable
#define hipHostUnregister cudaHostUnregister
#define hipMalloc cudaMalloc
#define hipMemGetInfo cudaMemGetInfo
#define hipMemcpy2DAsync cudaMemcpy2DAsync
#define hipMemcpyAsync cudaMemcpyAsync
#define hipMemcpyDefault cudaMemcpyDefault
#define hipMemsetAsync cudaMemsetAsync
#define hipSetDevice cudaSetDevice
#define hipStreamCreate cudaStreamCreate
#define hipStreamCreateWithFlags cudaStreamCreateWithFlags
#define hipStreamDestroy cudaStreamDestroy
#define hipStreamNonBlocking cudaStreamNonBlocking
#define hipStreamSynchronize cudaStreamSynchronize
#define hipStreamWaitEvent cudaStreamWaitEvent
#define hipStream_t cudaStream_t
#define hipSuccess cudaSuccess
#define hipHostFree cudaFreeHost
#define hipHostMalloc cudaHostAlloc
#define hipHostMallocPortable cudaHostAllocPortable

struct hipDeviceProp_t : cudaDeviceProp {
  const char* gcnArchName = "gfx942:sramecc+:xnack-";
};
#define hipGetDeviceProperties cudaGetDeviceProperties

inline cudaError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION;
  return cudaSuccess;
}

/// A block has 64 KB of LDS, and need not ask for it.
inline cudaError_t hipLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** args, size_t shared_bytes,
                                   cudaStream_t stream) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, kernel);
  if (attributes.sharedSizeBytes + shared_bytes > 65536) return cudaErrorInvalidValue;
  if (static_cast<int>(shared_bytes) > attributes.maxDynamicSharedSizeBytes)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
  return cudaLaunchKernel(kernel, blocks, threads, args, shared_bytes, stream);
}
