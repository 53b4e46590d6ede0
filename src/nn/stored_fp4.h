// What decides whether a stored layer can be repacked as it lies in its file, and the matrix that it becomes.
#pragma once

#include <algorithm>
#include <string>

#include "io/layer_reader.h"

namespace halfbyte::nn {

inline bool has_whole_tiles(int64_t rows, int64_t cols) { return rows % kTileRows == 0 && cols % kTileCols == 0; }

/// True if each of the layer's matrices has the given size and is no more, apart from scales and a stack's biases.
inline bool is_plain_matrix(const io::StoredLayer& layer, int64_t rows, int64_t cols) {
  const auto is_expected = [&](const std::string& name) {
    return name == layer.codes || name == layer.block_scales || name == layer.global_scales || name == layer.codebook ||
           name == layer.input_scale || name == layer.pre_quant_scale || std::ranges::count(layer.others, name) > 0 ||
           (name == layer.bias && layer.info.experts > 0);
  };
  return layer.stored_rows == rows && layer.stored_cols == cols && layer.info.rows == rows && layer.info.cols == cols &&
         layer.info.rotation_rounds == 0 && !layer.transposed &&
         (has_whole_tiles(rows, cols) || !is_fp4(layer.info.format)) &&
         std::ranges::all_of(layer.tensors(), is_expected);
}

/// Such a scale is right only over codes that are all zero, which `LayerReader::rows` checks.
inline bool has_zero_global_scale(const io::LayerReader& reader) {
  return std::ranges::count(reader.part_scales(), 0.0F) > 0;
}

inline bool has_nan_scale(Format format, const void* block_scales, int64_t count) {
  return io::first_not_finite(block_scales, format == Format::nvfp4 ? DType::e4m3 : DType::e8m0, count) >= 0;
}

/// For whole tiles. `allocate(shape, dtype)` gives each tensor.
template <class Allocate>
QuantMatrix empty_fp4(Format format, int64_t rows, int64_t cols, const Allocate& allocate) {
  const int64_t block_cols = format == Format::nvfp4 ? kNvfp4Block : kMxBlock;
  return {.format = format,
          .rows = rows,
          .cols = cols,
          .block_cols = block_cols,
          .codes = allocate(Shape{rows / kTileRows, cols / kCodesPerWord, kTileRows}, DType::i32),
          .block_scales = allocate(Shape{rows / kTileRows, cols / block_cols, kTileRows}, DType::u8),
          .global_scales = allocate(Shape{rows}, DType::f32),
          .e4m3_units = allocate(Shape{rows}, DType::f32)};
}

/// `rows` rows in the format and width of `like`.
template <class Allocate>
QuantMatrix empty_fp4(const io::StoredLayer& like, int64_t rows, const Allocate& allocate) {
  QuantMatrix matrix = empty_fp4(like.info.format, rows, like.stored_cols, allocate);
  matrix.rotation_group = like.info.rotation_group;
  return matrix;
}

}  // namespace halfbyte::nn
