#pragma once

#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels {

/// The place of a GEMM's tile `index`. Tiles go down a band of rows before they go across, so the blocks at work share
/// operands that stay in L2.
struct BandedTile {
  int band, down, across;

  __device__ __forceinline__ BandedTile(int index, int band_tiles, int row_tiles, int output_tiles)
      : band(index / (band_tiles * output_tiles)) {
    const int first = band * band_tiles, within = index - first * output_tiles;
    const int height = min(band_tiles, row_tiles - first);
    down = first + within % height;
    across = within / height;
  }
};

}  // namespace halfbyte::kernels
