// The short kernels of a decode step run two at a time: one works while the next fetches its weights.
#pragma once

#include "kernels/gpu/launch.h"

namespace halfbyte::kernels {

/// Hopper starts a block beside another only if their kernels divide L1 and shared memory alike, and otherwise piles
/// blocks onto the few idle multiprocessors. This gives `kernel` the division that those of a decode step share.
void share_multiprocessors(Context& ctx, const void* kernel);

template <class Args>
void launch_overlapping(Context& ctx, void (*kernel)(Args), const Grid& grid, const Args& args) {
  share_multiprocessors(ctx, reinterpret_cast<const void*>(kernel));
  launch(ctx, kernel, grid, args);
}

#ifdef __CUDACC__
/// `await_earlier_kernels`, but the next kernel starts only then. Its blocks spread evenly, as no third kernel is in
/// their way, and it may at once read what the earlier ones wrote.
__device__ __forceinline__ void await_earlier_kernels_then_start_next() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}
#endif

}  // namespace halfbyte::kernels
