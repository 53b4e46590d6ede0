// Rewrites a prepared input in the form and order in which a GEMM reads it.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int64_t kHalfBlock = kTileCols / 2;
constexpr int8_t kDoubledE2m1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Sixteen columns as integers times one scale.
struct HalfBlock {
  int8_t codes[kHalfBlock];
  float scale;
};

HB_HD HalfBlock read_half_block(const PreparedRows& x, int64_t row, int64_t col) {
  HalfBlock half{};
  if (x.recipe == Recipe::int8_block) {
    memcpy(half.codes, x.values.row(row) + col, kHalfBlock);
    half.scale = x.block_scales.row<float>(row)[col / kInt8Block];
  } else if (col < x.cols) {
    const uint8_t* bytes = x.values.row<uint8_t>(row) + col / 2;
    const uint8_t* scales = x.block_scales.row<uint8_t>(row);
    for (int64_t k = 0; k < kHalfBlock; ++k) half.codes[k] = kDoubledE2m1[bytes[k / 2] >> (4 * (k % 2)) & 15];
    const bool is_nvfp4 = x.recipe == Recipe::nvfp4;
    half.scale = (is_nvfp4 ? decode_e4m3(scales[col / kNvfp4Block]) : decode_e8m0(scales[col / kMxBlock])) / 2;
  }
  return half;
}

void pack_integers(const PreparedRows& x, int64_t row, Range cols, int64_t block_cols, Int8Block* block) {
  for (int64_t col = cols.begin; col < cols.end; col += kTileCols, ++block) {
    int low[2] = {};
    int high[2] = {};
    HB_UNROLL for (int64_t h = 0; h < 2; ++h) {
      const HalfBlock half = read_half_block(x, row, col + h * kHalfBlock);
      split_inputs(half.codes, block->codes + h * kHalfBlock, low[h], high[h]);
      block->seeds[h] = make_sum(-12 * low[h], -12 * high[h]);
      block->scales[h] = half.scale * fp4_unit(block_cols);
    }
    if (block_cols == kTileCols) block->seeds[0] = make_sum(-12 * (low[0] + low[1]), -12 * (high[0] + high[1]));
  }
}

void pack_floats(const PreparedRows& x, int64_t row, Range cols, float* values) {
  if (x.block_scales.data == nullptr) {
    const DType dtype = x.values.dtype;
    const int64_t bytes = dtype == DType::f32 ? 4 : dtype == DType::bf16 ? 2 : 1;
    widen(x.values.row(row) + cols.begin * bytes, dtype, cols.size(), values);
  } else {
    for (int64_t k = 0; k < cols.size(); k += kHalfBlock) {
      const HalfBlock half = read_half_block(x, row, cols.begin + k);
      for (int64_t i = 0; i < kHalfBlock; ++i) values[k + i] = static_cast<float>(half.codes[i]) * half.scale;
    }
  }
  for (int64_t k = cols.size(); k < round_up(cols.size(), kTileCols); ++k) values[k] = 0;
}

}  // namespace

void pack_input(const PreparedRows& x, int64_t block_cols, const PackedInput& packed, Range rows) {
  const int64_t cols = padded_cols(x.recipe, x.cols);
  const int64_t step = chunk_cols(packed.method);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t col = 0; col < cols; col += step) {
      const Range chunk{col, least(cols, col + step)};
      if (packed.method == Method::fp4_int8) {
        pack_integers(x, row, chunk, block_cols, packed.at<Int8Block>(row, col));
      } else {
        pack_floats(x, row, chunk, packed.at<float>(row, col));
      }
    }
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
