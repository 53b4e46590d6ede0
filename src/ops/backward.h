// Gradients of the forward operations. `dy` is the gradient of the loss with respect to an operation's result. Sums
// are in f32 with one rounding, and the forward pass's own roundings count as the identity.
#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

/// x^T as a dense weight for `linear`, in x's dtype.
QuantMatrix transposed(Context& ctx, const Tensor& x);

/// dy W, then the epilogue, which may have a LoRA and a residual without a gate.  dy: [rows, out]  w: [out, in]
/// W is taken as stored, and is expanded to dy's dtype in bounded scratch. `out` may be the residual's base.
Tensor linear_backward(Context& ctx, const Tensor& dy, const QuantMatrix& w, const Epilogue& epilogue = {},
                       Tensor out = {});

/// sums += a^T b, for operands of which one is narrow.  a: [rows, m]  b: [rows, n]  sums: f32 [m, n]
void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums);

/// The gradient of the y in base + gate * y; dy itself without a gate.
Tensor gate_backward(Context& ctx, const Residual& residual, const Tensor& dy);

/// The gradient of `norm.x`, plus `base` if that is given. It takes dy's place.
Tensor norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base = {});

/// The gradient of x = [gate | value] in silu(gate) * value. It takes x's place.
Tensor swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy);

/// Turns the gradients of q and k after `transform` into those before it, in place. `heads` are as they were before.
void transform_heads_backward(Context& ctx, const Heads& heads, const HeadTransform& transform, const Heads& gradients);

/// `attention` with a new tensor for its `log_sums`.
AttentionOutput attention_with_log_sums(Context& ctx, const Heads& heads);

/// Fills `gradients`, in memory linear in the rows, for heads that are not grouped. With P = softmax(q k^T /
/// sqrt(head_dim)):
///
///   dv = P^T dy    dS = P * (dy v^T - rowsum(dy * out)) / sqrt(head_dim)    dq = dS k    dk = dS^T q
void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& dy,
                        const Heads& gradients);

}  // namespace halfbyte::ops
