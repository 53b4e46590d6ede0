#include "ops/linear.h"

#include "core/error.h"
#include "kernels/kernels.h"
#include "ops/checks.h"
#include "ops/elementwise.h"

namespace halfbyte::ops {
namespace {

void check_operands(const Checks& check, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) {
  check.on_device("x", x.values);
  check.on_device("the weight", w.codes);
  require(x.cols == w.cols, "linear: x has ", x.cols, " columns, but the weight [", w.rows, ", ", w.cols, "] needs ",
          w.cols);
  require(x.recipe == Recipe::wide || is_fp4(w.format), "linear: ", name_of(w.format),
          " weights take unquantised inputs, not ", name_of(x.recipe));
  HB_ASSERT(!epilogue.swiglu || (!epilogue.residual.base && w.rows % 2 == 0));
  if (epilogue.bias) check.vector("bias", epilogue.bias, DType::f32, w.rows);
  if (!epilogue.branch_input) return;
  check.matrix("branch_input", epilogue.branch_input, x.dtype, x.rows, epilogue.branch_weight.cols());
  check.matrix("branch_weight", epilogue.branch_weight, x.dtype, w.rows, epilogue.branch_input.cols());
}

}  // namespace

Tensor linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue, Tensor out) {
  const Checks check(ctx, "linear");
  check_operands(check, x, w, epilogue);
  const int64_t cols = epilogue.swiglu ? w.rows / 2 : w.rows;
  if (!out) out = ctx.empty({x.rows, cols}, x.dtype);
  check.matrix("out", out, out.dtype() == DType::f32 && epilogue.is_plain() ? DType::f32 : x.dtype, x.rows, cols);
  if (epilogue.residual.base) check_residual(ctx, epilogue.residual, out);
  if (x.rows == 0) return out;

  const kernels::Kernels& kernels = kernels::select(ctx);
  if (epilogue.is_plain() || kernels.fuses(ctx, x, w, epilogue)) {
    kernels.linear(ctx, {x, w, epilogue, out});
    return out;
  }
  const Tensor y = ctx.empty({x.rows, w.rows}, x.dtype);
  kernels.linear(ctx, {x, w, {epilogue.bias, epilogue.branch_input, epilogue.branch_weight}, y});
  if (epilogue.swiglu) {
    kernels.prepare(ctx, RowSource::swiglu(y), {}, {Recipe::wide, x.dtype, x.rows, cols, out});
  } else {
    kernels.add_residual(ctx, epilogue.residual, y, out);
  }
  return out;
}

bool fuses_epilogue(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) {
  return kernels::select(ctx).fuses(ctx, x, w, epilogue);
}

}  // namespace halfbyte::ops
