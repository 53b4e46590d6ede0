#pragma once

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

/// A matrix of any width and alignment that is read in chunks, each row as runs of `width` values. Beyond its run a
/// chunk loads zeros and stores nothing.
struct RaggedRows {
  Rows rows;
  int width;
  bool is_whole;

  RaggedRows(const Tensor& tensor, int64_t width)
      : rows(tensor), width(static_cast<int>(width)), is_whole(width % kChunk == 0 && is_aligned(tensor)) {}
  RaggedRows(const Tensor& tensor) : RaggedRows(tensor, tensor.rank() == 1 ? tensor.size() : tensor.cols()) {}

  __device__ explicit operator bool() const { return static_cast<bool>(rows); }

  __device__ __forceinline__ Chunk load(int64_t row, int col, int run = 0) const {
    if (col >= width) return {};
    if (is_whole) return rows.load_chunk(row, run * width + col);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = col + i < width ? rows.load(row, run * width + col + i) : 0;
    return chunk;
  }

  __device__ __forceinline__ void store(const Chunk& chunk, int64_t row, int col, int run = 0) const {
    if (col >= width) return;
    if (is_whole) return rows.store_chunk(row, run * width + col, chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (col + i < width) rows.store(row, run * width + col + i, chunk[i]);
    }
  }
};

/// The lanes that hold a head, a chunk each: a power of two.
inline int lanes_of_head(int64_t head_dim) {
  int lanes = 1;
  while (lanes * kChunk < head_dim) lanes *= 2;
  return lanes;
}

__device__ __forceinline__ float dot_chunks(const Chunk& a, const Chunk& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

}  // namespace halfbyte::kernels
