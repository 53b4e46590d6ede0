// The rearrangements of bytes that dialects differ by. Each is exact, and each has its inverse here.
#pragma once

#include <cstdint>

#include "core/scalar.h"
#include "core/tensor.h"

namespace halfbyte::io {

/// cuBLAS reads block scales in tiles of 128 rows and 4 columns, padded with zero bytes.
constexpr int64_t kSwizzleRows = 128;
constexpr int64_t kSwizzleCols = 4;

/// Where the scale of `row` and `block` lies in swizzled scales with `blocks` to a row.
HB_HD int64_t swizzled_index(int64_t row, int64_t block, int64_t blocks) {
  const int64_t tile = row / kSwizzleRows * ceil_div(blocks, kSwizzleCols) + block / kSwizzleCols;
  return tile * kSwizzleRows * kSwizzleCols + row % 32 * 16 + row % kSwizzleRows / 32 * 4 + block % kSwizzleCols;
}

/// The stored shape of `rows` by `blocks` swizzled scales.
Shape swizzled_shape(int64_t rows, int64_t blocks);
/// Row-major one-byte scales to u8 of `swizzled_shape`.
Tensor swizzle(const Tensor& scales);
/// Row `row` of swizzled scales, `blocks` bytes of it.
void unswizzle_row(const uint8_t* swizzled, int64_t row, int64_t blocks, uint8_t* target);

/// Exchanges the two codes of each byte.
HB_HD uint32_t swap_nibbles(uint32_t word) { return (word << 4 & 0xF0F0F0F0U) | (word >> 4 & 0x0F0F0F0FU); }
/// The same in place.
void swap_nibbles(uint8_t* codes, int64_t count);

}  // namespace halfbyte::io
