// What the host tells the packed GEMM's kernel, and the tiles that it is compiled for.
#pragma once

#include <span>

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/sm90/tensor_map.h"
#include "kernels/stream_k.h"

namespace halfbyte::kernels::sm90 {

/// E4M3 sums move from the tensor core's short accumulator to f32 after each window of columns.
constexpr int kWindowCols = 512;
/// The outputs of a warpgroup.
constexpr int kGroupOutputs = 64;
/// The most sums that a block holds.
constexpr int kMostBlockSums = 256 * 128;

struct PackedGemmArgs {
  CUtensorMap x, codes, scales, out, residual;  ///< the last two for tiles with slabs
  EpilogueView epilogue;
  const float* e4m3_units;
  float4* split_k;  ///< `kMostBlockSums` for each of two segments of each block
  StreamK plan;
  int row_tiles;
  std::array<int, Partitions::kMost> tile_ends, output_ends;  ///< of each partition; the last repeats
  uint64_t weight_policy;
};

struct PackedVariant {
  void (*kernel)(PackedGemmArgs);
  int rows, outputs;  ///< of a block's tile
  int cluster, threads, shared_bytes;
  bool has_slabs;  ///< results leave by TMA, so they must be aligned bf16, and partitions whole multiples of
                   ///< `kGroupOutputs`
  int window_clocks;
};

std::span<const PackedVariant> packed_variants(Recipe recipe, Format format);

}  // namespace halfbyte::kernels::sm90
