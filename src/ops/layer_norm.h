#pragma once

#include "core/context.h"
#include "kernels/layer_norm.h"

namespace halfbyte::ops {

/// (x - mean) / sqrt(variance + eps) * gain + bias over each row, in f32 with one rounding.  gain, bias: f32 [cols]
Tensor layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps);

/// x times the normal distribution's share below x: exactly, or by the usual approximation through tanh.
Tensor gelu(Context& ctx, const Tensor& x, Gelu kind);

}  // namespace halfbyte::ops
