#include "ops/layer_norm.h"

#include "ops/checks.h"

namespace halfbyte::ops {

Tensor layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps) {
  const Checks check(ctx, "layer_norm");
  check.activations("x", x);
  check.vector("gain", gain, DType::f32, x.cols());
  check.vector("bias", bias, DType::f32, x.cols());
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (out.size() > 0) kernels::select<kernels::LayerNormKernels>(ctx).layer_norm(ctx, x, gain, bias, eps, out);
  return out;
}

Tensor gelu(Context& ctx, const Tensor& x, Gelu kind) {
  Checks(ctx, "gelu").activations("x", x);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (out.size() > 0) kernels::select<kernels::LayerNormKernels>(ctx).gelu(ctx, x, kind, out);
  return out;
}

}  // namespace halfbyte::ops
