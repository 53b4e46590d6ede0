#pragma once

#include <cuda.h>

#include "core/tensor.h"

namespace halfbyte::kernels::sm90 {

/// TMA moves boxes this wide, swizzled as `wgmma` reads them.
constexpr int kBoxBytes = 128;

/// Describes an aligned matrix as rows of bytes, moved `box_rows` at a time. Outside it, loads give zeros and stores
/// do nothing. An absent tensor gives a map that must not be used.
CUtensorMap make_tensor_map(const Tensor& matrix, int box_rows);

/// Describes a matrix whose long rows are each cut into lines. A box is a part of several rows: whole lines of
/// `kBoxBytes`, which are swizzled, or `box_bytes` of one longer line.
struct LinedBox {
  int64_t line_bytes;
  int box_bytes, box_lines, box_rows;
};
CUtensorMap make_lined_map(const Tensor& matrix, const LinedBox& box);

}  // namespace halfbyte::kernels::sm90
