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
  // Only for a batch of matrices, whose stored arrays follow one another:
  int64_t count = 1;
  const int64_t* offsets = nullptr;  ///< bytes from the targets above to each matrix's
  int64_t stored_scale_bytes = 0;    ///< of one matrix
  const float* stored_global_scales = nullptr;
  float* global_scales = nullptr;

  /// The work of one matrix.
  HB_HD Repacking of(int64_t matrix) const {
    if (offsets == nullptr) return *this;
    const int64_t bytes = offsets[matrix];
    Repacking one = *this;
    one.stored_codes += matrix * layout.rows * (layout.cols / kCodesPerWord);
    one.stored_scales += matrix * stored_scale_bytes;
    one.stored_global_scales += matrix * layout.rows;
    one.codes += bytes / int64_t{sizeof(uint32_t)};
    one.scales += bytes;
    one.units += bytes / int64_t{sizeof(float)};
    one.global_scales += bytes / int64_t{sizeof(float)};
    return one;
  }

  /// `largest` is the largest that `move` has returned for the row.
  HB_HD void finish(int64_t row, uint32_t largest) const {
    units[row] = e4m3_unit(layout.format, static_cast<uint8_t>(largest));
    if (offsets != nullptr) global_scales[row] = stored_global_scales[row];
  }

  /// Moves `kTileCols` columns of a row, and returns the largest of their scales without the sign.
  HB_HD uint32_t move(int64_t row, int64_t first_col) const {
    for (int64_t col = first_col; col < first_col + kTileCols; col += kCodesPerWord) {
      const uint32_t word = stored_codes[(row * layout.cols + col) / kCodesPerWord];
      codes[layout.word_index(row, col)] = high_nibble_first ? io::swap_nibbles(word) : word;
    }
    const bool is_nvfp4 = layout.format == Format::nvfp4;
    const int64_t moved = is_nvfp4 ? kTileCols / kNvfp4Block : kTileCols / kMxBlock;
    const int64_t first = first_col / kTileCols * moved;
    const int64_t blocks = layout.blocks_per_row;
    uint32_t largest = 0;
    for (int64_t block = first; block < first + moved; ++block) {
      const uint8_t scale = stored_scales[swizzled ? io::swizzled_index(row, block, blocks) : row * blocks + block];
      scales[layout.fp4_scale_index(row, block)] = scale;
      const uint32_t magnitude = is_nvfp4 ? scale & 0x7FU : scale;
      largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
  }
};

}  // namespace halfbyte::kernels
