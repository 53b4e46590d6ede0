#pragma once

#include "core/context.h"

namespace halfbyte::kernels {

/// True if every row can be read with 16-byte loads from its start. An absent tensor can.
inline bool is_aligned(const Tensor& tensor) {
  const bool has_rows = tensor.rank() > 1;
  return reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0 &&
         (!has_rows || tensor.row_stride() * element_bytes(tensor.dtype()) % 16 == 0);
}

/// `tensor`, or a contiguous copy if it is not aligned. The copy is aligned if a row's bytes are a multiple of 16.
inline Tensor aligned(Context& ctx, const Tensor& tensor) { return is_aligned(tensor) ? tensor : ctx.upload(tensor); }

}  // namespace halfbyte::kernels
