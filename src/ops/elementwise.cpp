#include "ops/elementwise.h"

#include <bit>

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {
namespace {

Tensor map(Context& ctx, std::string_view name, Unary function, const Tensor& x, DType dtype) {
  const Checks check(ctx, name);
  check.activations("x", x);
  Tensor out = ctx.empty(x.shape(), dtype);
  check.activations("the result", out);
  if (out.size() > 0) kernels::backend(ctx).map(ctx, function, x, out);
  return out;
}

}  // namespace

Tensor embed(Context& ctx, const Tensor& ids, const QuantMatrix& table) {
  const Checks check(ctx, "embed");
  check.vector("ids", ids, DType::i32, ids.size());
  check.on_device("the table", table.codes);
  const bool is_rotated = table.rotation_group != 0;
  Tensor out = ctx.empty({ids.size(), table.cols}, is_rotated ? DType::f32 : ctx.dtype());
  if (out.size() > 0) kernels::backend(ctx).embed(ctx, ids, table, out);
  return is_rotated ? cast(ctx, rotate_groups(ctx, out, table.rotation_group), ctx.dtype()) : out;
}

Tensor cast(Context& ctx, const Tensor& x, DType dtype) {
  return x.dtype() == dtype ? x : map(ctx, "cast", Unary::identity, x, dtype);
}

Tensor silu(Context& ctx, const Tensor& x) { return map(ctx, "silu", Unary::silu, x, x.dtype()); }

Tensor rotate_groups(Context& ctx, const Tensor& x, int64_t group) {
  Checks(ctx, "rotate_groups").activations("x", x);
  const auto size = static_cast<uint64_t>(group);
  require(std::has_single_bit(size) && std::countr_zero(size) % 2 == 0 && group <= 4096 && x.cols() % group == 0,
          "rotate_groups: the group must be a power of 4 up to 4096 that divides ", x.cols(), " columns, not ", group);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (out.size() > 0) kernels::backend(ctx).rotate_groups(ctx, x, group, out);
  return out;
}

Tensor add_residual(Context& ctx, const Residual& residual, const Tensor& y, Tensor out) {
  check_residual(ctx, residual, y);
  if (!out) out = ctx.empty(y.shape(), y.dtype());
  Checks(ctx, "add_residual").matrix("out", out, y.dtype(), y.rows(), y.cols());
  if (out.size() > 0) kernels::backend(ctx).add_residual(ctx, residual, y, out);
  return out;
}

void check_residual(Context& ctx, const Residual& residual, const Tensor& y) {
  const Checks check(ctx, "residual");
  check.activations("y", y);
  check.matrix("base", residual.base, y.dtype(), y.rows(), y.cols());
  if (!residual.gate) return;
  check.matrix("gate", residual.gate, y.dtype(), Checks::kAny, y.cols());
  check.vector("table_rows", residual.table_rows, DType::i32, y.rows());
}

Tensor layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps) {
  const Checks check(ctx, "layer_norm");
  check.activations("x", x);
  check.vector("gain", gain, DType::f32, x.cols());
  check.vector("bias", bias, DType::f32, x.cols());
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (out.size() > 0) kernels::backend(ctx).layer_norm(ctx, x, gain, bias, eps, out);
  return out;
}

Tensor gelu(Context& ctx, const Tensor& x, Gelu kind) {
  Checks(ctx, "gelu").activations("x", x);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (out.size() > 0) kernels::backend(ctx).gelu(ctx, x, kind, out);
  return out;
}

Tensor l1_distances(Context& ctx, const Tensor& x, const Tensor& y) {
  const Checks check(ctx, "l1_distances");
  check.activations("x", x);
  check.matrix("y", y, x.dtype(), x.rows(), x.cols());
  Tensor out = ctx.empty({x.rows(), 2}, DType::f32);
  if (x.rows() > 0) kernels::backend(ctx).l1_distances(ctx, x, y, out);
  return out;
}

}  // namespace halfbyte::ops
