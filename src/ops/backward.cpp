#include "ops/backward.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/attention.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/linear.h"

namespace halfbyte::ops {
namespace {

/// It holds H3's largest weight in bf16 whole.
constexpr int64_t kTransposedBytes = int64_t{320} << 20;
constexpr int64_t kColumnStep = 256;

using kernels::backend;

QuantMatrix transposed_cols(Context& ctx, const QuantMatrix& w, int64_t begin, int64_t end, DType dtype) {
  QuantMatrix out;
  out.rows = end - begin;
  out.cols = w.rows;
  out.codes = ctx.empty({out.rows, out.cols}, dtype);
  out.global_scales = ctx.empty({out.rows}, DType::f32);
  backend(ctx).transpose(ctx, w, begin, out);
  return out;
}

void check_alike(const Checks& check, std::string_view name, const Tensor& tensor, const Tensor& model) {
  check.matrix(name, tensor, model.dtype(), model.rows(), model.cols());
}

void check_heads(const Checks& check, const Heads& heads, const Tensor& q) {
  check.activations("q", q);
  for (const Tensor* part : {&heads.q, &heads.k, &heads.v}) check_alike(check, "each of q, k and v", *part, q);
  require(q.rows() > 0 && heads.head_dim > 0 && heads.head_dim <= kMaxHeadDim && q.cols() % heads.head_dim == 0,
          "attention: ", q.shape(), " does not hold heads of ", heads.head_dim);
}

void check_attended(const Checks& check, const AttentionOutput& attended, const Heads& heads) {
  check_alike(check, "out", attended.out, heads.q);
  check.matrix("log_sums", attended.log_sums, DType::f32, heads.query_heads(), heads.q.rows());
  HB_ASSERT(attended.log_sums.is_contiguous());
}

}  // namespace

QuantMatrix transposed(Context& ctx, const Tensor& x) {
  Checks(ctx, "transposed").activations("x", x);
  HB_ASSERT(x.is_contiguous());
  QuantMatrix unscaled;
  unscaled.rows = x.rows();
  unscaled.cols = x.cols();
  unscaled.codes = x;
  return transposed_cols(ctx, unscaled, 0, x.cols(), x.dtype());
}

Tensor linear_backward(Context& ctx, const Tensor& dy, const QuantMatrix& w, const Epilogue& epilogue, Tensor out) {
  const Checks check(ctx, "linear_backward");
  check.activations("dy", dy);
  check.matrix("dy", dy, dy.dtype(), Checks::kAny, w.rows);
  check.on_device("the weight", w.codes);
  HB_ASSERT(!epilogue.bias && !epilogue.swiglu && !epilogue.residual.gate);
  if (!out) out = ctx.empty({dy.rows(), w.cols}, dy.dtype());
  const int64_t steps = kTransposedBytes / (w.rows * element_bytes(dy.dtype())) / kColumnStep;
  const int64_t at_once = std::max<int64_t>(steps, 1) * kColumnStep;
  const Prepared rows{Recipe::wide, dy.dtype(), dy.rows(), dy.cols(), dy};
  for (int64_t begin = 0; begin < w.cols; begin += at_once) {
    const int64_t end = std::min(begin + at_once, w.cols);
    Epilogue part = epilogue;
    part.lora_weight = part.lora_weight.slice_rows(begin, end);
    part.residual.base = part.residual.base.slice_cols(begin, end);
    linear(ctx, rows, transposed_cols(ctx, w, begin, end, dy.dtype()), part, out.slice_cols(begin, end));
  }
  return out;
}

void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) {
  const Checks check(ctx, "add_outer_products");
  check.activations("a", a);
  check.matrix("b", b, a.dtype(), a.rows(), b.cols());
  check.matrix("sums", sums, DType::f32, a.cols(), b.cols());
  if (a.rows() > 0) backend(ctx).add_outer_products(ctx, a, b, sums);
}

Tensor gate_backward(Context& ctx, const Residual& residual, const Tensor& dy) {
  if (!residual.gate) return dy;
  check_residual(ctx, residual, dy);
  Tensor out = ctx.empty(dy.shape(), dy.dtype());
  if (out.size() > 0) backend(ctx).gate_backward(ctx, residual, dy, out);
  return out;
}

Tensor norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base) {
  const Checks check(ctx, "norm_backward");
  HB_ASSERT(norm.kind == RowSource::Kind::norm);
  check.activations("dy", dy);
  check_alike(check, "x", norm.x, dy);
  check.vector("gain", norm.gain, DType::f32, dy.cols());
  if (base) check_alike(check, "base", base, dy);
  if (const Modulation& modulation = norm.modulation; modulation.scale) {
    check.matrix("scale", modulation.scale, dy.dtype(), Checks::kAny, dy.cols());
    check.vector("table_rows", modulation.table_rows, DType::i32, dy.rows());
  }
  if (dy.size() > 0) backend(ctx).norm_backward(ctx, norm, dy, base, dy);
  return dy;
}

Tensor swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) {
  const Checks check(ctx, "swiglu_backward");
  check.activations("dy", dy);
  check.matrix("x", x, dy.dtype(), dy.rows(), 2 * dy.cols());
  if (dy.size() > 0) backend(ctx).swiglu_backward(ctx, x, dy);
  return x;
}

void transform_heads_backward(Context& ctx, const Heads& heads, const HeadTransform& transform,
                              const Heads& gradients) {
  const Checks check(ctx, "transform_heads_backward");
  check_heads(check, heads, heads.q);
  check_heads(check, gradients, heads.q);
  if (transform.is_identity()) return;
  HB_ASSERT(!transform.rotation ||
            (transform.rotation.rows() == heads.q.rows() && transform.rotation.cols() <= heads.head_dim));
  backend(ctx).transform_backward(ctx, heads.q, heads.head_dim, transform.q_gain, transform, gradients.q);
  backend(ctx).transform_backward(ctx, heads.k, heads.head_dim, transform.k_gain, transform, gradients.k);
}

AttentionOutput attention_with_log_sums(Context& ctx, const Heads& heads) {
  check_heads(Checks(ctx, "attention"), heads, heads.q);
  const Tensor log_sums = ctx.empty({heads.query_heads(), heads.q.rows()}, DType::f32);
  return {attention(ctx, heads, {.log_sums = log_sums}), log_sums};
}

void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& dy,
                        const Heads& gradients) {
  const Checks check(ctx, "attention_backward");
  check_heads(check, heads, heads.q);
  check_heads(check, gradients, heads.q);
  check_attended(check, attended, heads);
  check_alike(check, "dy", dy, heads.q);
  backend(ctx).attention_backward(ctx, heads, attended, dy, gradients);
}

}  // namespace halfbyte::ops
