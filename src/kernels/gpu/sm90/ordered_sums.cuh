// Sums in global memory that several blocks add to, in an order that a counter fixes.
#pragma once

#include "kernels/gpu/sm90/pipeline.cuh"

namespace halfbyte::kernels::sm90 {

/// Starts a copy from shared memory, as one of the stores that `await_stores` counts.
__device__ __forceinline__ void store_bytes(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\ncp.async.bulk.commit_group;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

/// Likewise, adding f32 values to those that are there.
__device__ __forceinline__ void add_floats(void* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\ncp.async.bulk.commit_group;" ::"l"(
          global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

/// Waits until `counter` is `count`. This thread's later stores come after those of the thread that set it.
__device__ __forceinline__ void await_count(const int* counter, int count) {
  while (load_acquire(counter) != count) {
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void publish_count_after_stores(int* counter, int count) {
  asm volatile("cp.async.bulk.wait_group 0;\nfence.proxy.async.global;" ::: "memory");
  store_release(counter, count);
}

}  // namespace halfbyte::kernels::sm90
