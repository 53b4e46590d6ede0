// Reads one tile of FP4 weights. Lanes are the tile's rows, which are the GEMM's outputs.
#pragma once

#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {

template <int64_t kBlockCols>
class Fp4Tile {
 public:
  /// Columns count from `col`, a multiple of 32.
  HB_HD Fp4Tile(const MatrixView& w, int64_t first_output, int64_t col)
      : words_(static_cast<const uint32_t*>(w.codes) + w.word_index(first_output, col)),
        scales_(static_cast<const uint8_t*>(w.block_scales) + w.fp4_scale_index(first_output, col / kBlockCols)) {}

  /// Columns 8 * word to 8 * word + 7.
  HB_HD Ints words(int64_t word, int64_t vector) const {
    return load<Ints>(words_ + word * kTileRows + vector * kLanes);
  }

  /// A weight is its doubled code times this and `fp4_unit`.
  HB_HD Floats scales(int64_t block, int64_t vector) const {
    const uint8_t* bytes = scales_ + block * kTileRows + vector * kLanes;
    return kBlockCols == kNvfp4Block ? load_e4m3_over_256(bytes) : load_e8m0(bytes);
  }

  /// Asks for the codes or the scales of `count` columns from `col`, which may lie in the tiles that follow.
  HB_HD void fetch_codes(int64_t col, int64_t count) const {
    prefetch(words_, col * (kTileRows / 2), count * (kTileRows / 2));
  }
  HB_HD void fetch_scales(int64_t col, int64_t count) const {
    prefetch(scales_, col * (kTileRows / kBlockCols), count * (kTileRows / kBlockCols));
  }
  HB_HD void fetch(int64_t col, int64_t count) const {
    fetch_codes(col, count);
    fetch_scales(col, count);
  }

  /// Moves on by `cols`, into the tiles that follow if need be.
  HB_HD void advance(int64_t cols = kTileCols) {
    words_ += cols * (kTileRows / kCodesPerWord);
    scales_ += cols * (kTileRows / kBlockCols);
  }

 private:
  const uint32_t* words_;
  const uint8_t* scales_;
};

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
