// FP4 from the order of a file into the tiles of a `QuantMatrix`, on the device that will use it.
#pragma once

#include "core/context.h"
#include "formats/e4m3_unit.h"
#include "io/byte_order.h"

namespace halfbyte::kernels {

/// The rows and the columns are multiples of `kTileRows` and `kTileCols`.
struct Repacking {
  const uint32_t* stored_codes;
  const uint8_t* stored_scales;
  bool high_nibble_first;
  bool swizzled;
  MatrixView layout;
  uint32_t* codes;
  uint8_t* scales;
  float* units;

  /// Moves `kTileCols` columns of a row, and returns the largest of their scales without the sign.
  HB_HD uint32_t move(int64_t row, int64_t first_col) const {
    for (int64_t col = first_col; col < first_col + kTileCols; col += kCodesPerWord) {
      const uint32_t word = stored_codes[(row * layout.cols + col) / kCodesPerWord];
      codes[layout.word_index(row, col)] = high_nibble_first ? io::swap_nibbles(word) : word;
    }
    const bool is_nvfp4 = layout.format == Format::nvfp4;
    const int64_t count = is_nvfp4 ? kTileCols / kNvfp4Block : kTileCols / kMxBlock;
    const int64_t first = first_col / kTileCols * count;
    const int64_t blocks = layout.blocks_per_row;
    uint32_t largest = 0;
    for (int64_t block = first; block < first + count; ++block) {
      const uint8_t scale = stored_scales[swizzled ? io::swizzled_index(row, block, blocks) : row * blocks + block];
      scales[layout.fp4_scale_index(row, block)] = scale;
      const uint32_t magnitude = is_nvfp4 ? scale & 0x7FU : scale;
      largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
  }
};

}  // namespace halfbyte::kernels
