// The vendor's runtime. CUDA and HIP name most things alike but for the prefix: HB_GPU(Free) is cudaFree or hipFree.
#pragma once

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define HB_GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#define HB_GPU(name) cuda##name
#endif

#include "core/error.h"
#include "core/gpu.h"

namespace halfbyte::gpu {

/// Keeps the next call from reporting the last failure again.
inline void forget_error() { static_cast<void>(HB_GPU(GetLastError)()); }

/// Throws `OutOfMemory` where that is the cause: kernels, streams and graphs take the GPU's memory too.
void check(HB_GPU(Error_t) status, const char* action);

inline HB_GPU(Stream_t) native(const Stream& stream) { return static_cast<HB_GPU(Stream_t)>(stream.get()); }

/// Page-locked memory from the runtime's own allocator.
std::shared_ptr<void> allocate_locked(size_t bytes);

}  // namespace halfbyte::gpu
