// NVFP4 operands as cuBLASLt's block-scaled GEMM reads them.
#pragma once

#include "core/context.h"
#include "io/byte_order.h"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// One operand in scratch memory, padded with zeros. The library takes one factor for the whole GEMM, so what a
/// row's own scale differs by is left for the epilogue:
///
///   y[m, n] = (x.alpha * sum over k of x[m, k] w[n, k]) * x.row_factors[m] * w.row_factors[n]
///
/// The even column lies in the high nibble, as ComfyUI hands it over. cuBLAS takes the low one first, which reorders
/// the terms of a block in both operands alike.
struct BlockScaled {
  static constexpr int64_t kRowMultiple = 16;
  static constexpr int64_t kColMultiple = 32;  ///< cuBLAS wants rows of whole 16-byte pieces

  Tensor codes;         ///< u8 [padded rows, padded cols / 2]
  Tensor block_scales;  ///< u8 of `io::swizzled_shape`. cuBLAS ignores their signs, so those are moved to the codes.
  Tensor alpha;         ///< f32 [1]: the first row's scale, which for x is multiplied by w's
  Tensor row_factors;   ///< f32 [rows]; 1 for every row whose scale is the first row's
};

BlockScaled arrange_block_scaled(Context& ctx, const QuantMatrix& w);
/// x is in the nvfp4 recipe, and has one partition.
BlockScaled arrange_block_scaled(Context& ctx, const Prepared& x, const BlockScaled& w);

/// Fills `sums`, which is f32 [x's padded rows, w's padded rows]. Tests on a GPU without FP4 tensor cores put one in
/// the context's `backend_state`, where it stands in for the library.
using BlockScaledGemm = std::function<void(Context&, const BlockScaled& x, const BlockScaled& w, const Tensor& sums)>;

/// The work of `arrange_block_scaled`, which any device does with `move`.
struct Arrangement {
  /// Reads rows that lie one after another, or in the tiles of a `QuantMatrix`.
  template <class Element>
  struct Source {
    const Element* data;
    int64_t tile_stride, row_stride, col_stride;

    HB_HD Element at(int64_t row, int64_t col) const {
      return data[row / kTileRows * tile_stride + row % kTileRows * row_stride + col * col_stride];
    }
  };
  /// Two blocks of codes.
  struct alignas(16) Piece {
    uint32_t words[4];
  };

  Source<uint32_t> stored_codes;
  Source<uint8_t> stored_scales;
  const float* row_scales;
  const float* other_alpha;  ///< may be null
  int64_t rows, blocks, padded_rows;
  Piece* codes;
  uint32_t* scales;
  float* alpha;
  float* row_factors;

  /// The swizzled scales are whole tiles, each of `io::kSwizzleRows` rows and one group of four blocks.
  HB_HD int64_t row_tiles() const { return ceil_div(rows, io::kSwizzleRows); }
  HB_HD int64_t groups() const { return ceil_div(blocks, io::kSwizzleCols); }

  HB_HD void move(int64_t row, int64_t group) const {
    const int64_t first = group * io::kSwizzleCols;
    const int64_t pieces_per_row = ceil_div(blocks, 2);
    uint32_t four_scales = 0;
    for (int half = 0; half < 2; ++half) {
      Piece piece{};
      for (int i = 0; i < 2; ++i) {
        const int place = 2 * half + i;
        if (row < rows && first + place < blocks)
          four_scales |= read_block(row, first + place, &piece.words[int64_t{2} * i]) << 8 * place;
      }
      const int64_t index = first / 2 + half;
      if (row < padded_rows && index < pieces_per_row) codes[row * pieces_per_row + index] = piece;
    }
    scales[io::swizzled_index(row, first, blocks) / io::kSwizzleCols] = four_scales;
    if (group == 0 && row < rows) split_scale(row);
  }

  /// Writes a block's two words, and returns its scale.
  HB_HD uint32_t read_block(int64_t row, int64_t block, uint32_t* words) const {
    const uint32_t scale = stored_scales.at(row, block);
    const uint32_t signs = (scale >> 7) * 0x88888888U;
    for (int i = 0; i < 2; ++i) words[i] = io::swap_nibbles(stored_codes.at(row, 2 * block + i)) ^ signs;
    return scale & 0x7FU;
  }

  HB_HD void split_scale(int64_t row) const {
    // A first row of zeros or NaN, or with a scale that would underflow in alpha, must not spoil the others.
    const float size = fabsf(row_scales[0]);
    const float shared = size >= 0x1p-40F && size <= 0x1p40F ? row_scales[0] : 1;
    row_factors[row] = row_scales[row] / shared;
    if (row == 0) *alpha = other_alpha != nullptr ? shared * *other_alpha : shared;
  }
};

}  // namespace halfbyte::kernels
