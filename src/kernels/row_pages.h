// How compressed sparse attention stores its rows, each the key and the value of every head.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace halfbyte {

/// A row has value bytes and scale bytes. Every scale is a power of two.
///
///   encoding    values                                      scales
///   f32, bf16   as named                                    none
///   fp8_blocks  E4M3, but the last `rope_dim` ones in bf16  E8M0 for each 64 E4M3 values, padded to 8 bytes
///   fp8_whole   E4M3, padded to 4 bytes                     one f32
enum class RowEncoding : uint8_t { f32, bf16, fp8_blocks, fp8_whole };

constexpr int kFp8RowBlock = 64;

struct RowFormat {
  RowEncoding encoding = RowEncoding::f32;
  int width = 0;
  int rope_dim = 0;  ///< the last values, which turn in adjacent pairs

  int value_bytes() const {
    if (encoding == RowEncoding::fp8_blocks) return width + rope_dim;
    if (encoding == RowEncoding::fp8_whole) return (width + 3) / 4 * 4;
    return width * (encoding == RowEncoding::f32 ? 4 : 2);
  }
  int scale_bytes() const {
    constexpr int kValuesPerWord = 8 * kFp8RowBlock;
    if (encoding == RowEncoding::fp8_blocks) return (width - rope_dim + kValuesPerWord - 1) / kValuesPerWord * 8;
    return encoding == RowEncoding::fp8_whole ? 4 : 0;
  }
  int64_t row_bytes() const { return value_bytes() + scale_bytes(); }
  bool operator==(const RowFormat&) const = default;
};

/// Row i is entry i % page_rows of page i / page_rows. A page holds the values of all its rows, then their scales.
/// With `fp8_blocks`, a width of 512 and a `rope_dim` of 64, these are the 584-byte rows of vLLM and FlashMLA.
struct RowPages {
  Tensor pages{};  ///< u8 [pages, page_rows * row_bytes]; pages may lie further apart
  RowFormat format{};
  int64_t page_rows = 1;

  explicit operator bool() const { return static_cast<bool>(pages); }
  int64_t rows() const { return pages ? pages.rows() * page_rows : 0; }
};

}  // namespace halfbyte
