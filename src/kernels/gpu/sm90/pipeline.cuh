// Rings, TMA and warp roles: how a loading warp feeds maths warpgroups through a ring of shared memory.
#pragma once

#include "kernels/gpu/sm80/barrier.cuh"
#include "kernels/gpu/sm90/tensor_map.h"

namespace halfbyte::kernels::sm90 {

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kMostSharedBytes = 227 * 1024;

/// `kRows` rows of a matrix, `kBoxBytes` wide. It must start on a multiple of 1024 bytes for the swizzle to hold.
template <int kRows>
struct Box {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  uint4 pieces[kRows][kBoxBytes / 16];

  __device__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8]; }
};

/// Uniform over the warp in a way that the compiler can see, so that addresses made from it stay in uniform registers.
__device__ __forceinline__ int warpgroup_index() {
  return shuffle_from(static_cast<int>(threadIdx.x) / kWarpgroupSize, 0);
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// The first half of `await_earlier_kernels`, for threads that read only weights.
__device__ __forceinline__ void let_later_kernels_start() { cudaTriggerProgrammaticLaunchCompletion(); }

/// Orders no memory access, and so waits for none.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// Counts towards a `sync_named` without waiting.
__device__ __forceinline__ void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Makes new barriers visible to TMA and to the rest of the cluster. All threads call it.
__device__ __forceinline__ void publish_barriers() {
  fence_new_barriers();
  __syncthreads();
  sync_cluster();
}

/// A role's place in a ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

/// The barriers of a ring. The blocks of a cluster load into each other's stages, so a stage is free only when the
/// maths warps of all of them have released it.
template <int kStages, int kCluster>
struct Ring {
  Barrier filled[kStages];
  Barrier drained[kStages];

  __device__ void init(int maths_warps, int loaders = 1) {
    for (int stage = 0; stage < kStages; ++stage)
      filled[stage].init(loaders), drained[stage].init(maths_warps * kCluster);
  }
  /// For the loader: waits for the stage to be free, and gives the barrier that its loads complete.
  __device__ Barrier& claim(const Cursor<kStages>& cursor, int bytes) {
    drained[cursor.stage].wait(cursor.parity ^ 1);
    filled[cursor.stage].arrive_expecting(bytes);
    return filled[cursor.stage];
  }
  __device__ void await(const Cursor<kStages>& cursor) { filled[cursor.stage].wait(cursor.parity); }
  /// Each maths warp calls it once it has finished reading `stage`.
  __device__ void release(int stage) {
    if (threadIdx.x % kWarpSize < kCluster) drained[stage].arrive_in(threadIdx.x % kWarpSize);
  }
};

/// Loads a box to the same place in `kBlocks` blocks of the cluster: this one alone, or all.
template <int kBlocks = 1>
__device__ __forceinline__ void load_box(void* shared, const CUtensorMap& map, int byte, int row, Barrier& barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(shared)),
        "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, "
        "{%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t{(1 << kBlocks) - 1})
        : "memory");
  }
}

/// What L2 does with the lines that a load brings.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

/// Loads a box of a `make_lined_map`.
__device__ __forceinline__ void load_lines(void* shared, const CUtensorMap& map, int byte, int line, int row,
                                           Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte), "r"(line), "r"(row), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Writes one word or four to the twin of `shared` in `block` of the cluster, and counts them at its `barrier`.
template <int kWords>
__device__ __forceinline__ void store_in(int block, void* shared, const uint32_t (&words)[kWords], Barrier& barrier) {
  static_assert(kWords == 1 || kWords == 4);
  const auto twin = [block](const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
  };
  if constexpr (kWords == 1) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %2, [%1];" ::"r"(twin(shared)),
                 "r"(twin(&barrier)), "r"(words[0])
                 : "memory");
  } else {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            twin(shared)),
        "r"(twin(&barrier)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
}

__device__ __forceinline__ void load_bytes(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

/// Each thread that wrote shared memory calls this before TMA may read it.
__device__ __forceinline__ void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void store_box(const void* shared, const CUtensorMap& map, int byte, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];\ncp.async.bulk.commit_group;" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(byte), "r"(row)
      : "memory");
}

/// Waits until at most `kPending` of this thread's stores are still reading shared memory.
template <int kPending>
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// The inverse of `load_matrices`.
__device__ __forceinline__ void store_matrices(void* shared, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared)), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

}  // namespace halfbyte::kernels::sm90
