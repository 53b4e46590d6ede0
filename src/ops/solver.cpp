#include "ops/solver.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {

Tensor multiply(Context& ctx, const Tensor& a, const Tensor& b) {
  const Checks check(ctx, "multiply");
  check.activations("a", a);
  check.matrix("b", b, a.dtype(), Checks::kAny, a.cols());
  HB_ASSERT(a.cols() > 0);
  Tensor out = ctx.empty({a.rows(), b.rows()}, DType::f32);
  if (out.size() > 0) kernels::backend(ctx).multiply(ctx, a, b, out);
  return out;
}

Tensor gather(Context& ctx, const Gather& gather, Tensor out) {
  const Checks check(ctx, "gather");
  check.activations("x", gather.x);
  const int64_t rows = gather.rows ? gather.rows.size() : gather.x.rows();
  const int64_t cols = gather.cols ? gather.cols.size() : gather.x.cols();
  if (gather.rows) check.vector("rows", gather.rows, DType::i32, rows);
  if (gather.cols) check.vector("cols", gather.cols, DType::i32, cols);
  if (gather.row_scales) check.vector("row_scales", gather.row_scales, DType::f32, rows);
  if (gather.is_symmetric) check.matrix("x", gather.x, DType::f32, gather.x.cols(), gather.x.cols());
  if (!out) out = ctx.empty({rows, cols}, DType::f32);
  for (const Tensor& matrix : {out, gather.base}) {
    if (!matrix) continue;
    check.activations("each of out and base", matrix);
    check.matrix("each of out and base", matrix, matrix.dtype(), rows, cols);
  }
  if (out.size() > 0) kernels::backend(ctx).gather(ctx, gather, out);
  return out;
}

void add_scaled(Context& ctx, const Tensor& target, const Tensor& x, float scale) {
  gather(ctx, {.x = x, .scale = scale, .base = target}, target);
}

Tensor row_norms(Context& ctx, const Tensor& x) {
  Checks(ctx, "row_norms").activations("x", x);
  Tensor out = ctx.empty({x.rows(), 2}, DType::f32);
  if (x.rows() > 0) kernels::backend(ctx).row_norms(ctx, x, out);
  return out;
}

void round_panel(Context& ctx, const Panel& panel) {
  const Checks check(ctx, "round_panel");
  const int64_t rows = panel.weights.rows();
  const int64_t cols = panel.weights.cols();
  const int64_t block = panel.format == Format::nvfp4 ? kNvfp4Block : kMxBlock;
  HB_ASSERT(is_fp4(panel.format) && cols % block == 0 && cols <= Panel::kMostCols);
  check.matrix("weights", panel.weights, DType::f32, rows, cols);
  if (panel.carried) check.matrix("carried", panel.carried, DType::f32, rows, cols);
  check.matrix("factor", panel.factor, DType::f32, cols, cols);
  check.matrix("errors", panel.errors, DType::f32, rows, cols);
  check.vector("row_places", panel.row_places, DType::i32, rows);
  check.vector("col_places", panel.col_places, DType::i32, cols);
  check.on_device("block_scales", panel.block_scales);
  check.matrix("codes", panel.codes, DType::u8, panel.block_scales.rows(), panel.block_scales.cols() * block / 2);
  if (panel.weights.size() > 0) kernels::backend(ctx).round_panel(ctx, panel);
}

}  // namespace halfbyte::ops
