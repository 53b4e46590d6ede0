// Reads one tile of FP4 weights. Lanes are the tile's rows, which are the product's outputs.
#pragma once

#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {

template <int64_t kBlockCols>
class Fp4Tile {
 public:
  /// A weight is its doubled code times `scales` times this.
  static constexpr float kUnit = kBlockCols == kNvfp4Block ? 128 : 0.5F;

  /// Columns count from `col`, a multiple of 32.
  HB_HD Fp4Tile(const MatrixView& w, int64_t first_output, int64_t col)
      : words_(static_cast<const uint32_t*>(w.codes) + w.word_index(first_output, col)),
        scales_(static_cast<const uint8_t*>(w.block_scales) + w.fp4_scale_index(first_output, col / kBlockCols)) {}

  /// Columns 8 * word to 8 * word + 7.
  HB_HD Ints words(int64_t word, int64_t vector) const {
    return load<Ints>(words_ + word * kTileRows + vector * kLanes);
  }

  HB_HD Floats scales(int64_t block, int64_t vector) const {
    const uint8_t* bytes = scales_ + block * kTileRows + vector * kLanes;
    return kBlockCols == kNvfp4Block ? load_e4m3_over_256(bytes) : load_e8m0(bytes);
  }

  /// Moves on by 32 columns, and asks for the 32 that lie `ahead_cols` further, in this tile or those that follow.
  HB_HD void advance(int64_t ahead_cols) {
    prefetch(words_, ahead_cols * kTileRows / 2, kTileCols * kTileRows / 2);
    prefetch(scales_, ahead_cols / kBlockCols * kTileRows, kCacheLineBytes);
    words_ += kTileCols / kCodesPerWord * kTileRows;
    scales_ += kTileCols / kBlockCols * kTileRows;
  }

 private:
  const uint32_t* words_;
  const uint8_t* scales_;
};

/// How far ahead a product that is bound by memory asks for weights: 2 KB of codes. Measured on Zen 3.
constexpr int64_t kPrefetchCols = 128;

/// Adds registers to the sums of consecutive rows of a tile.
template <int kRows>
HB_HD void add_to_tile(const Floats (&sums)[kRows][kTileVectors], float* target) {
  HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      float* at = target + r * kTileRows + v * kLanes;
      store(load(at) + sums[r][v], at);
    }
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
