#pragma once

#include <cuda.h>

#include "core/tensor.h"

namespace halfbyte::kernels::sm90 {

/// TMA moves boxes this wide, swizzled as `wgmma` reads them.
constexpr int kBoxBytes = 128;

/// Describes an aligned matrix as rows of bytes, moved `box_rows` at a time. Outside it, loads give zeros and stores
/// do nothing. An absent tensor gives a map that must not be used.
CUtensorMap make_tensor_map(const Tensor& matrix, int box_rows);

}  // namespace halfbyte::kernels::sm90
