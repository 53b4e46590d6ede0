// The sm_80 instructions that kernels use, under names.
#pragma once

#include "kernels/gpu/halves.cuh"

namespace halfbyte::kernels {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The kernel's dynamic shared memory.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) char dynamic_shared_memory[];
  return *reinterpret_cast<Storage*>(dynamic_shared_memory);
}

/// Starts a copy of 16 bytes to shared memory, past L1. Unless `is_inside`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool is_inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(is_inside ? 16 : 0)
               : "memory");
}

/// The same for 8 bytes, through L1.
__device__ __forceinline__ void copy_eight_async(void* shared, const void* global, bool is_inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(is_inside ? 8 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A barrier that warps may reach from different places in the code. Barrier 0 is `__syncthreads`'s.
__device__ __forceinline__ void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ int load_acquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

__device__ __forceinline__ void store_release(int* counter, int count) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

/// For a result to repeat, a counter must order the blocks that add to it.
__device__ __forceinline__ void add_to_global(float* sum, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(value) : "memory");
}

/// sums[16, 8] += a[16, 16] b[8, 16]^T in bf16. With g = lane / 4 and t = lane % 4, a thread holds rows g and g + 8
/// of a (even and odd registers) and of sums (columns 2t and 2t + 1), and row g of b.
__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Likewise in either 16-bit float.
template <DType kType>
__device__ __forceinline__ void mma_halves(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == DType::bf16) {
    mma_bf16(sums, a, b0, b1);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

/// sums[16, 8] += a[16, 32] b[8, 32]^T in int8. The registers hold the same bytes of each row as in `mma_bf16`.
__device__ __forceinline__ void mma_int8(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Likewise in E4M3. Only code compiled for sm_89 or later may reach it.
__device__ __forceinline__ void mma_e4m3(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

/// Four 8 x 8 matrices of 16-bit values; lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(shared))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(shared))
               : "memory");
}

/// 2^`exponent` twice, in bf16.
__device__ constexpr uint32_t bf16_pair_of_power(int exponent) { return (exponent + 127) * 0x00800080U; }

/// Bytes 2 * `half` and the next as a pair of bf16, exactly. NaN bytes, which no loaded matrix has, do not give NaN.
__device__ __forceinline__ uint32_t decode_e4m3_pair(uint32_t bytes, int half) {
  uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(bytes), "r"(half == 0 ? 0x9180 : 0xB3A2));
  return multiply_bf16_pairs(sign_extended << 4 & 0x87F087F0U, bf16_pair_of_power(120));
}

__device__ __forceinline__ uint32_t decode_e8m0_pair(uint32_t bytes, int half) {
  uint32_t pair = __byte_perm(bytes, 0, half == 0 ? 0x4140 : 0x4342) << 7;
  constexpr uint32_t kScaleOfByteZero = 0x00400040;
  asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(kScaleOfByteZero));
  return pair;
}

__device__ __forceinline__ float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace halfbyte::kernels
