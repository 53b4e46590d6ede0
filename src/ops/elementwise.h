#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

/// Rows `ids` of `table`, dequantised, in the context's dtype.  ids: i32 [rows], which the caller has checked.
Tensor embed(Context& ctx, const Tensor& ids, const QuantMatrix& table);

/// x rounded or widened to `dtype`; x itself if it is that already.
Tensor cast(Context& ctx, const Tensor& x, DType dtype);

/// x / (1 + exp(-x)).
Tensor silu(Context& ctx, const Tensor& x);

/// `halfbyte::rotate_groups` of each row, in f32 with one rounding.
Tensor rotate_groups(Context& ctx, const Tensor& x, int64_t group);

/// base + gate * y, rounded after the product and after the sum. The result goes to `out` if that is given; it may be
/// the base or y.
Tensor add_residual(Context& ctx, const Residual& residual, const Tensor& y, Tensor out = {});

/// f32 [rows, 2]: each row's sum of |x - y|, and of |y|.
Tensor l1_distances(Context& ctx, const Tensor& x, const Tensor& y);

/// Throws unless `residual` fits y.
void check_residual(Context& ctx, const Residual& residual, const Tensor& y);

/// (x - mean) / sqrt(variance + eps) * gain + bias over each row, in f32 with one rounding.  gain, bias: f32 [cols]
Tensor layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps);

/// x * Phi(x), through erf or by the tanh approximation.
Tensor gelu(Context& ctx, const Tensor& x, Gelu kind);

}  // namespace halfbyte::ops
