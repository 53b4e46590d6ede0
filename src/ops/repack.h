#pragma once

#include "core/context.h"
#include "formats/quant_matrix.h"

namespace halfbyte::ops {

/// An FP4 matrix as its file holds it, or a batch of them one after another, on the context's device.
struct StoredFp4 {
  Tensor codes;   ///< u8 [rows * cols / 2]
  Tensor scales;  ///< u8: row-major, or in the order of `io::swizzle`
  bool high_nibble_first = false;
  bool swizzled = false;
  Tensor global_scales{};  ///< of a batch: f32 [count * rows], which are copied too
  Tensor offsets{};        ///< of a batch: i64 [count], the bytes from each of the target's tensors to a matrix's own
};

/// Fills the codes, block scales and `e4m3_units` of `target` as `QuantMatrix::pack` would. Its sizes are whole tiles.
/// GEMMs read weights without waiting for the kernels before them, so a copy must be queued between the two.
void repack(Context& ctx, const StoredFp4& stored, const QuantMatrix& target);

}  // namespace halfbyte::ops
