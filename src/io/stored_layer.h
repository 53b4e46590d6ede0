#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/checkpoint.h"

namespace halfbyte::io {

/// Where one layer lies in a checkpoint's tensors and in what order, for reading it or for writing it.
/// Each dialect fills this in; the code that moves bytes knows no dialect. An absent tensor has an empty name.
struct StoredLayer {
  std::string name;
  LayerInfo info{};

  std::string codes{};
  std::string block_scales{};
  std::string global_scales{};  ///< NVFP4's second level, or an 8-bit layer's scale per tensor, part or row
  std::string codebook{};       ///< int4's levels. Without one, a code is its level plus 8, or in two's complement
  std::string input_scale{};
  std::string bias{};
  std::string pre_quant_scale{};
  std::vector<std::string> others{};  ///< a rotation's tensors (`rotations.h`), markers and the like

  DType code_dtype = DType::u8;
  DType group_scale_dtype = DType::e4m3;  ///< of packed integers; or f32
  int64_t stored_rows = 0;
  int64_t stored_cols = 0;
  int64_t padded_to = 1;  ///< the stored sizes may be the true ones rounded up to a multiple of this
  int64_t block_rows = 1;
  int64_t block_cols = 0;            ///< 0 without block scales
  std::vector<int64_t> part_rows{};  ///< the rows under each global scale of one matrix
  bool twos_complement = false;
  bool high_nibble_first = false;
  bool swizzled = false;
  bool reciprocal = false;  ///< the global and input scales divide
  bool transposed = false;  ///< codes and block scales have their last two axes exchanged

  /// The names that are not empty.
  std::vector<std::string> tensors() const;
  /// The format, or a dense layer's type, such as "bf16".
  std::string_view format_name() const {
    return info.format == Format::dense ? name_of(code_dtype) : name_of(info.format);
  }
  int64_t matrices() const { return info.experts > 0 ? info.experts : 1; }
  int64_t row_bytes() const {
    if (is_packed_int(info.format)) return packed_row_bytes(info.format, stored_cols);
    return is_fp4(info.format) ? stored_cols / 2 : stored_cols * element_bytes(code_dtype);
  }
  int64_t blocks_per_row() const { return block_cols == 0 ? 0 : ceil_div(stored_cols, block_cols); }
  /// True if each row has its own one-byte block scales.
  bool is_microscaled() const { return is_fp4(info.format) || info.format == Format::mxfp8; }
  /// `shape` behind the axis of experts, if there is one.
  Shape stacked(Shape shape) const;
  /// The shape of one matrix's block scales, in this layer's order.
  Shape block_scale_shape() const;
};

/// The columns under one block scale of NVFP4, MXFP4 or MXFP8.
constexpr int64_t block_cols_of(Format format) { return format == Format::nvfp4 ? kNvfp4Block : kMxBlock; }

}  // namespace halfbyte::io
