#pragma once

#include "kernels/gpu/sm80/barrier.cuh"

namespace halfbyte::kernels {

/// Split-K within a cluster: shared memory that every block can write its sums to. It counts the bytes as they come,
/// which is much quicker than a cluster's barrier with its fence. Before Hopper a cluster is one block.
template <int kSlots>
struct ClusterReduce {
  float2 slots[kSlots];
  Barrier barrier;

  /// The whole block calls `open` early, `await_all_open` before it sends, and `await_values` before it reads.
  __device__ void open(int blocks, int expected_slots) {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    if (threadIdx.x == 0) {
      barrier.init(1);
      barrier.arrive_expecting(expected_slots * 8);
      fence_new_barriers();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ void await_all_open(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  __device__ void send(int blocks, int block, int slot, float2 value) {
    if (blocks == 1) slots[slot] = value;
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    asm volatile(
        "{\n.reg .b32 slot, barrier;\nmapa.shared::cluster.u32 slot, %0, %2;\nmapa.shared::cluster.u32 barrier, %1, "
        "%2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, [barrier];\n}" ::"r"(
            shared_address(&slots[slot])),
        "r"(shared_address(&barrier)), "r"(block), "f"(value.x), "f"(value.y)
        : "memory");
#endif
  }

  __device__ void await_values(int blocks) {
    if (blocks == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    barrier.wait(0);
#endif
  }
};

}  // namespace halfbyte::kernels
