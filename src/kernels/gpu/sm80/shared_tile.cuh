#pragma once

#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/ptx.cuh"

namespace halfbyte::kernels {

/// Rows of 16-bit floats whose 16-byte pieces are swizzled, so that `load_matrices` touches each bank once. A block of
/// `kThreads` fills it.
template <int kRows, int kCols>
struct SharedTile {
  static constexpr int kThreads = 128;
  static constexpr int kPieces = kCols / 8;
  uint4 pieces[kRows][kPieces];

  __device__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8]; }

  /// Rows from `end` on become zeros: what lies there may be NaN, which a weight of 0 would not remove.
  __device__ void start_copy(const Rows& source, int first, int end, int col) {
    const int piece = threadIdx.x % kPieces;
#pragma unroll
    for (int offset = 0; offset < kRows; offset += kThreads / kPieces) {
      const int row = offset + threadIdx.x / kPieces;
      copy_async(at(row, piece), source.at<uint16_t>(min(first + row, end - 1), col + piece * 8), first + row < end);
    }
    commit_copies();
  }

  /// `start_copy` of rows that all exist, with less arithmetic.
  __device__ __forceinline__ void start_whole_copy(const Rows& source, int first, int col = 0) {
    constexpr int kRowsAtOnce = kThreads / kPieces;
    static_assert(kRowsAtOnce % 8 == 0, "all of a thread's pieces must be swizzled alike");
    const int row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    const char* next = source.at<char>(first + row, 2 * (col + piece * 8));
#pragma unroll
    for (int offset = 0; offset < kRows; offset += kRowsAtOnce, next += kRowsAtOnce * source.stride_bytes)
      copy_async(at(row, piece) + offset * kPieces, next, true);
    commit_copies();
  }

  /// `start_copy` for a long run of tiles, of which only the last is ragged.
  __device__ __forceinline__ void start_next_copy(const Rows& source, int first, int end, int col) {
    if constexpr (kThreads / kPieces % 8 == 0) {
      if (first + kRows <= end) return start_whole_copy(source, first, col);
    }
    start_copy(source, first, end, col);
  }

  // The 16 x 16 values from `row` and `col` on, as an operand of `mma_bf16`.
  __device__ __forceinline__ void load_a(uint32_t (&a)[4], int row, int col) {
    const int lane = threadIdx.x % kWarpSize;
    load_matrices(a, at(row + lane % 16, col / 8 + lane / 16));
  }
  /// b[0] and b[1] hold the first 8 rows, and the others the next 8.
  __device__ __forceinline__ void load_b(uint32_t (&b)[4], int row, int col) {
    const int lane = threadIdx.x % kWarpSize;
    load_matrices(b, at(row + lane % 8 + lane / 16 * 8, col / 8 + lane / 8 % 2));
  }
  /// Likewise the first 8 columns and the next, for a sum over the rows.
  __device__ __forceinline__ void load_b_transposed(uint32_t (&b)[4], int row, int col) {
    const int lane = threadIdx.x % kWarpSize;
    load_matrices_transposed(b, at(row + lane % 16, col / 8 + lane / 16));
  }
};

/// sums[first] and the next += a b^T, for b from a `SharedTile`.
template <DType kType = DType::bf16, int kEights>
__device__ __forceinline__ void mma_pair(float (&sums)[kEights][4], int first, const uint32_t (&a)[4],
                                         const uint32_t (&b)[4]) {
  mma_halves<kType>(sums[first], a, b[0], b[1]);
  mma_halves<kType>(sums[first + 1], a, b[2], b[3]);
}

/// sums[first] and the next, rounded, as the first operand of `mma_bf16`.
template <DType kType = DType::bf16, int kEights>
__device__ __forceinline__ void pack_a(uint32_t (&a)[4], const float (&sums)[kEights][4], int first) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    a[i] = pack_halves<kType>(sums[first + i / 2][i % 2 * 2], sums[first + i / 2][i % 2 * 2 + 1]);
}

/// An 8 x 8 matrix of 16-bit values, a pair in each lane as `load_matrices` leaves them.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A value that an earlier kernel may still change. It is good only for choosing what to prefetch.
__device__ __forceinline__ int guess_before_awaiting(const int32_t* address) {
  return *static_cast<const volatile int32_t*>(address);
}

}  // namespace halfbyte::kernels
