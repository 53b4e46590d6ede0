#include "io/byte_order.h"

#include <cstring>

namespace halfbyte::io {
namespace {

constexpr int64_t kTileBytes = kSwizzleRows * kSwizzleCols;

// Copies `blocks` bytes in runs of one tile's columns, which lie the given distances apart.
void copy_runs(const uint8_t* source, int64_t source_step, uint8_t* target, int64_t target_step, int64_t blocks) {
  const int64_t runs = blocks / kSwizzleCols;
  for (int64_t run = 0; run < runs; ++run) {
    std::memcpy(target + run * target_step, source + run * source_step, kSwizzleCols);
  }
  for (int64_t i = 0; i < blocks % kSwizzleCols; ++i) target[runs * target_step + i] = source[runs * source_step + i];
}

}  // namespace

Shape swizzled_shape(int64_t rows, int64_t blocks) {
  return {round_up(rows, kSwizzleRows), round_up(blocks, kSwizzleCols)};
}

Tensor swizzle(const Tensor& scales) {
  const int64_t blocks = scales.cols();
  Tensor swizzled = Tensor::zeros(swizzled_shape(scales.rows(), blocks), DType::u8);
  for (int64_t row = 0; row < scales.rows(); ++row) {
    copy_runs(scales.row<uint8_t>(row), kSwizzleCols, swizzled.data<uint8_t>() + swizzled_index(row, 0, blocks),
              kTileBytes, blocks);
  }
  return swizzled;
}

void unswizzle_row(const uint8_t* swizzled, int64_t row, int64_t blocks, uint8_t* target) {
  copy_runs(swizzled + swizzled_index(row, 0, blocks), kTileBytes, target, kSwizzleCols, blocks);
}

void swap_nibbles(uint8_t* codes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(codes[i] << 4 | codes[i] >> 4);
}

}  // namespace halfbyte::io
