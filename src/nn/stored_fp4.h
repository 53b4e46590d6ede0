// What decides whether a stored layer can be repacked as it lies in its file, and the matrix that it becomes.
#pragma once

#include <algorithm>
#include <string>

#include "io/layer_reader.h"

namespace halfbyte::nn {

/// True if each of the layer's matrices has the given size and is no more, apart from scales and a stack's biases.
inline bool is_plain_matrix(const io::StoredLayer& layer, int64_t rows, int64_t cols) {
  const auto is_expected = [&](const std::string& name) {
    return name == layer.codes || name == layer.block_scales || name == layer.global_scales || name == layer.codebook ||
           name == layer.input_scale || name == layer.pre_quant_scale || std::ranges::count(layer.others, name) > 0 ||
           (name == layer.bias && layer.info.experts > 0);
  };
  const bool has_whole_tiles = rows % kTileRows == 0 && cols % kTileCols == 0;
  return layer.stored_rows == rows && layer.stored_cols == cols && layer.info.rows == rows && layer.info.cols == cols &&
         layer.info.rotation_rounds == 0 && !layer.transposed && (has_whole_tiles || !is_fp4(layer.info.format)) &&
         std::ranges::all_of(layer.tensors(), is_expected);
}

/// Such a scale is right only over codes that are all zero, which `LayerReader::rows` checks.
inline bool has_zero_global_scale(const io::LayerReader& reader) {
  return std::ranges::count(reader.part_scales(), 0.0F) > 0;
}

inline bool has_nan_scale(Format format, const void* block_scales, int64_t count) {
  return io::first_not_finite(block_scales, format == Format::nvfp4 ? DType::e4m3 : DType::e8m0, count) >= 0;
}

/// `rows` rows in the format and width of `like`. `allocate(shape, dtype)` gives each tensor.
template <class Allocate>
QuantMatrix empty_fp4(const io::StoredLayer& like, int64_t rows, const Allocate& allocate) {
  const int64_t cols = like.stored_cols;
  return {.format = like.info.format,
          .rows = rows,
          .cols = cols,
          .block_cols = like.block_cols,
          .rotation_group = like.info.rotation_group,
          .codes = allocate(Shape{rows / kTileRows, cols / kCodesPerWord, kTileRows}, DType::i32),
          .block_scales = allocate(Shape{rows / kTileRows, cols / like.block_cols, kTileRows}, DType::u8),
          .global_scales = allocate(Shape{rows}, DType::f32),
          .e4m3_units = allocate(Shape{rows}, DType::f32)};
}

}  // namespace halfbyte::nn
