#pragma once

#include "formats/matrix_view.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

/// Codes `index` and `index` + 4 of a word as two bf16, each its value times 2^-126. One multiplication copies a
/// code's magnitude to the end of the exponent field and its sign to the top; E2M1's subnormal then lands on bf16's.
__device__ __forceinline__ uint32_t spread_e2m1_pair(uint32_t word, int index) {
  const uint32_t bytes = index < 2 ? word : word >> 8;
  const uint32_t copies = index % 2 == 0 ? (bytes & 0x000F000FU) * 0x1040U : (bytes & 0x00F000F0U) * 0x104U;
  return copies & 0x81C081C0U;
}

/// Sixteen codes, eight to a word, times `scale`.
__device__ __forceinline__ Chunk decode_e2m1_chunk(uint32_t first, uint32_t second, float scale) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t pair = spread_e2m1_pair(i < 4 ? first : second, i % 4);
    chunk[i / 4 * 8 + i % 4] = low_bf16(pair) * 0x1p126F * scale;
    chunk[i / 4 * 8 + i % 4 + 4] = high_bf16(pair) * 0x1p126F * scale;
  }
  return chunk;
}

__device__ __forceinline__ Chunk load_fp4_chunk(const MatrixView& w, int64_t row, int64_t col) {
  const uint32_t* words = static_cast<const uint32_t*>(w.codes) + w.word_index(row, col);
  const bool is_nvfp4 = w.format == Format::nvfp4;
  const uint8_t scale = static_cast<const uint8_t*>(
      w.block_scales)[w.fp4_scale_index(row, is_nvfp4 ? col / kNvfp4Block : col / kMxBlock)];
  return decode_e2m1_chunk(words[0], words[kTileRows], is_nvfp4 ? decode_e4m3(scale) : decode_e8m0(scale));
}

__device__ __forceinline__ Chunk load_packed_int_chunk(const MatrixView& w, int64_t row, int col) {
  const uint8_t* bytes = w.packed_row(row);
  const auto* nibbles = reinterpret_cast<const uint32_t*>(bytes + col / 2);
  const uint32_t words[] = {nibbles[0], nibbles[1]};
  Chunk chunk;
  if (w.format == Format::int4) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = w.codebooks[row * kCodebookLevels + (words[i / 8] >> (i % 8 * 4) & 15)];
  } else {
    const uint32_t tops = *reinterpret_cast<const uint32_t*>(bytes + w.cols / 2 + col / 4);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      // In the low bits of 2^23, a code is its own value.
      const uint32_t code = (words[i / 8] >> (i % 8 * 4) & 15) | (tops >> (2 * i) & 3) << 4;
      chunk[i] = from_bits(0x4B000000U | code) - (0x1p23F + kInt6Zero);
    }
  }
  const int block_cols = static_cast<int>(w.block_cols == 0 ? w.cols : w.block_cols);
  float scale = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i == 0 || (i % 4 == 0 && block_cols < kChunk)) scale = w.packed_scale(row, (col + i) / block_cols);
    chunk[i] = unpack_int8(chunk[i], scale);
  }
  return chunk;
}

/// True if `load_weight_chunk` can read the matrix.
inline bool has_whole_chunks(const MatrixView& w) {
  if (is_packed_int(w.format)) return true;
  return w.cols % kChunk == 0 && w.block_cols % kChunk == 0 && reinterpret_cast<uintptr_t>(w.codes) % 16 == 0;
}

/// `MatrixView::unscaled` of 16 columns, in any format.
__device__ __forceinline__ Chunk load_weight_chunk(const MatrixView& w, int64_t row, int64_t col) {
  if (is_fp4(w.format)) return load_fp4_chunk(w, row, col);
  if (is_packed_int(w.format)) return load_packed_int_chunk(w, row, static_cast<int>(col));
  const int64_t index = row * w.cols + col;
  if (w.code_dtype == DType::bf16) return load_bf16_chunk(static_cast<const uint16_t*>(w.codes) + index);
  if (w.code_dtype == DType::f32) return load_f32_chunk(static_cast<const float*>(w.codes) + index);
  Chunk chunk;
  if (w.code_dtype == DType::f16) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = decode_f16(static_cast<const uint16_t*>(w.codes)[index + i]);
    return chunk;
  }
  const uint4 bytes = *reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(w.codes) + index);
  const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
  const float scale = w.block_scale(row, col);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const auto byte = static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8));
    const float code = w.code_dtype == DType::i8     ? static_cast<int8_t>(byte)
                       : w.code_dtype == DType::e4m3 ? decode_e4m3(byte)
                                                     : decode_e5m2(byte);
    chunk[i] = code * scale;
  }
  return chunk;
}

}  // namespace halfbyte::kernels
