// FP4 weights in shared memory, and which of them a thread of a maths warp reads.
#pragma once

#include "formats/matrix_view.h"
#include "kernels/gpu/sm90/pipeline.cuh"

namespace halfbyte::kernels::sm90 {

/// A stage's columns. Decoders take them in two halves.
constexpr int kStageCols = 128;
constexpr int kStageWords = kStageCols / kCodesPerWord;

/// One stage of `kTiles` tiles, as TMA lays them down: a line of the box holds one word of each of a tile's rows.
/// MXFP4's scales fill the first half of their array.
template <int kTiles>
struct PackedStage {
  Box<kStageWords> codes[kTiles];
  uint8_t scales[kTiles * kTileRows * kStageCols / kNvfp4Block];
};

/// With g = lane / 4, a thread decodes rows 2g and 2g + 1 of its warp's 16, which the MMA takes for g and g + 8.
struct ThreadRows {
  int tile, row;

  __device__ explicit ThreadRows(int warp) : tile(warp / 2), row(warp % 2 * 16 + threadIdx.x % kWarpSize / 4 * 2) {}

  /// Bytes into a stage's codes, for one of its first 8 words.
  __device__ int codes_offset(int word) const {
    return (tile * kStageWords + word) * kBoxBytes + (row / 4 ^ word) * 16 + row % 4 * 4;
  }
  __device__ int scales_offset(int block_cols, int col) const {
    return (tile * kStageCols + col) / block_cols * kTileRows + row;
  }

  /// From a word's offset to that of word ^ `words`, and to the same word of a later half.
  __device__ static int moved(int offset, int words, int half) {
    return (offset ^ words * (kBoxBytes + 16)) + half * 8 * kBoxBytes;
  }
};

template <class Value>
__device__ __forceinline__ Value read_at(const void* shared, int offset) {
  return *reinterpret_cast<const Value*>(static_cast<const char*>(shared) + offset);
}

}  // namespace halfbyte::kernels::sm90
