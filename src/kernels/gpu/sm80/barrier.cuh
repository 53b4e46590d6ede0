// A barrier in shared memory that also counts bytes. Only code compiled for sm_90 or later may use it.
#pragma once

#include "kernels/gpu/sm80/ptx.cuh"

namespace halfbyte::kernels {

/// A phase ends when its arrivals and its expected bytes have all come.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// One arrival, after all that the warp's threads have read and written. racecheck does not follow that order, so
  /// where plain loads and stores depend on it, every thread arrives instead.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) arrive();
  }
  /// Holds the phase open until this thread's `copy_async`s so far have landed.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// Arrives at this barrier's twin in `block` of the cluster.
  __device__ void arrive_in(int block) {
    asm volatile(
        "{\n.reg .b32 twin;\nmapa.shared::cluster.u32 twin, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, "
        "[twin];\n}" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

/// Makes this thread's new barriers visible to TMA and to the rest of the cluster, once they have synchronised.
__device__ __forceinline__ void fence_new_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace halfbyte::kernels
