// The byte layout of a quantised matrix, and the plain struct through which kernels on any device read it.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "formats/codecs.h"

namespace halfbyte {

enum class Format : uint8_t { nvfp4, mxfp4, fp8, mxfp8, int8, int6, int4, dense };

HB_HD constexpr bool is_fp4(Format format) { return format == Format::nvfp4 || format == Format::mxfp4; }

/// Formats that stand for INT8 in fewer bits. A weight is `unpack_int8` of its code's level and its block's scale.
///
///   int4  a row has a nibble for each column, the even one low; a code indexes the row's codebook of 16 levels
///   int6  the same nibbles, and then each code's top two bits, four to a byte; the level is the code less 32
HB_HD constexpr bool is_packed_int(Format format) { return format == Format::int6 || format == Format::int4; }
HB_HD constexpr bool is_integer(Format format) { return format == Format::int8 || is_packed_int(format); }
HB_HD constexpr int64_t packed_row_bytes(Format format, int64_t cols) {
  return format == Format::int6 ? cols / 4 * 3 : cols / 2;
}

constexpr int kCodebookLevels = 16;
constexpr int kInt6Zero = 32;

/// Adding 1.5 * 2^23 rounds to an integer, ties to even.
HB_HD float unpack_int8(float level, float scale) {
  const float value = level * scale;
  return (value < -127 ? -127 : value > 127 ? 127 : value) + 0x1.8p23F - 0x1.8p23F;
}

/// FP4 is stored in tiles of 32 rows, with rows and columns padded to multiples of 32 by zero codes:
///
///   codes         [tile][column / 8][row in tile]      32-bit words of 8 codes, column j in bits 4j to 4j + 3
///   block_scales  [tile][column / block][row in tile]  bytes
///
/// A vector load then gives one word to each of 8 or 16 rows, as integer SIMD wants, and a warp's 16-byte loads give
/// each thread 8 columns of 4 rows, as tensor cores want. A tile is one contiguous stream in both arrays.
/// All other formats are row-major and unpadded.
constexpr int kTileRows = 32;
constexpr int kTileCols = 32;
constexpr int kCodesPerWord = 8;

struct MatrixView {
  Format format;
  DType code_dtype;
  int64_t rows;
  int64_t cols;
  int64_t padded_cols;
  int64_t block_cols;      ///< columns under one block scale; 0 without block scales
  int64_t blocks_per_row;  ///< counting padding
  const void* codes;
  const void* block_scales;
  const float* global_scales;
  const float* e4m3_units;
  const float* codebooks;
  DType scale_dtype;

  HB_HD int64_t word_index(int64_t row, int64_t col) const {
    return (row / kTileRows * (padded_cols / kCodesPerWord) + col / kCodesPerWord) * kTileRows + row % kTileRows;
  }
  HB_HD int64_t fp4_scale_index(int64_t row, int64_t block) const {
    return (row / kTileRows * blocks_per_row + block) * kTileRows + row % kTileRows;
  }

  HB_HD const uint8_t* packed_row(int64_t row) const {
    return static_cast<const uint8_t*>(codes) + row * packed_row_bytes(format, cols);
  }
  HB_HD float packed_scale(int64_t row, int64_t block) const {
    if (block_cols == 0) return 1;
    const int64_t index = row * blocks_per_row + block;
    return scale_dtype == DType::f32 ? static_cast<const float*>(block_scales)[index]
                                     : decode_e4m3(static_cast<const uint8_t*>(block_scales)[index]);
  }

  /// For packed integers this is the INT8 value, which has its block's scale in it.
  HB_HD float code(int64_t row, int64_t col) const {
    if (is_packed_int(format)) {
      const uint8_t* bytes = packed_row(row);
      const int nibble = bytes[col / 2] >> (4 * (col % 2)) & 15;
      const float level =
          format == Format::int4
              ? codebooks[row * kCodebookLevels + nibble]
              : static_cast<float>(nibble + (bytes[cols / 2 + col / 4] >> (2 * (col % 4)) & 3) * 16 - kInt6Zero);
      return unpack_int8(level, packed_scale(row, block_cols == 0 ? 0 : col / block_cols));
    }
    if (is_fp4(format)) {
      return decode_e2m1(static_cast<const uint32_t*>(codes)[word_index(row, col)] >> (4 * (col % kCodesPerWord)));
    }
    const int64_t index = row * cols + col;
    switch (code_dtype) {
      case DType::bf16:
        return decode_bf16(static_cast<const uint16_t*>(codes)[index]);
      case DType::f16:
        return decode_f16(static_cast<const uint16_t*>(codes)[index]);
      case DType::e4m3:
        return decode_e4m3(static_cast<const uint8_t*>(codes)[index]);
      case DType::e5m2:
        return decode_e5m2(static_cast<const uint8_t*>(codes)[index]);
      case DType::i8:
        return static_cast<const int8_t*>(codes)[index];
      default:
        return static_cast<const float*>(codes)[index];
    }
  }

  HB_HD float block_scale(int64_t row, int64_t col) const {
    const auto* bytes = static_cast<const uint8_t*>(block_scales);
    if (format == Format::nvfp4) return decode_e4m3(bytes[fp4_scale_index(row, col / kNvfp4Block)]);
    if (format == Format::mxfp4) return decode_e8m0(bytes[fp4_scale_index(row, col / kMxBlock)]);
    if (format == Format::mxfp8) return decode_e8m0(bytes[row * blocks_per_row + col / kMxBlock]);
    if (block_cols == 0 || is_packed_int(format)) return 1;
    return static_cast<const float*>(block_scales)[row * blocks_per_row + col / block_cols];
  }

  /// The weight before its row's global scale, which kernels apply to the sum. For FP4 it is exact in bf16.
  HB_HD float unscaled(int64_t row, int64_t col) const { return code(row, col) * block_scale(row, col); }
};

}  // namespace halfbyte
