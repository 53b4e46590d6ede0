#include "ops/linear.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"
#include "ops/vae.h"

namespace halfbyte::ops {
namespace {

// Kernels index the copies by these numbers, so wrong ones would read out of bounds.
void check_partitions(const Prepared& x, const QuantMatrix& w) {
  const int count = x.partitions.count;
  require(count >= 1 && count <= Partitions::kMost, "linear: x has ", count, " partitions, not 1 to ",
          Partitions::kMost);
  for (const Tensor* part : {&x.values, &x.block_scales, &x.row_scales}) {
    if (*part && part->rows() != count * x.rows)
      fail("linear: x holds ", part->rows(), " rows, but ", count, " partition(s) of ", x.rows, " need ",
           count * x.rows);
  }
  int64_t begin = 0;
  for (int p = 0; p < count && count > 1; ++p) {
    const int64_t end = x.partitions.ends.at(p);
    if (end <= begin || (p + 1 < count ? end % kTileRows != 0 : end != w.rows)) {
      fail("linear: x was prepared for partitions that end at ",
           Shape(x.partitions.ends.begin(), x.partitions.ends.begin() + count), ", but they must rise in multiples of ",
           kTileRows, " to the weight's ", w.rows, " rows");
    }
    begin = end;
  }
}

/// The epilogue is plain.
void multiply(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue, const Tensor& out) {
  const kernels::Backend& kernels = kernels::backend(ctx);
  if (x.partitions.count == 1 || plan_linear(ctx, x, w, epilogue).joins_partitions) {
    kernels.linear(ctx, {x, w, epilogue, out});
    return;
  }
  int64_t begin = 0;
  for (int p = 0; p < x.partitions.count; ++p) {
    const int64_t end = x.partitions.ends.at(p);
    kernels.linear(
        ctx, {x.copy(p),
              w.slice_rows(begin, end),
              {epilogue.bias.slice_rows(begin, end), epilogue.lora_input, epilogue.lora_weight.slice_rows(begin, end)},
              out.slice_cols(begin, end)});
    begin = end;
  }
}

void check_operands(const Checks& check, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) {
  check.on_device("x", x.values);
  check.on_device("the weight", w.codes);
  require(x.cols == w.cols, "linear: x has ", x.cols, " columns, but the weight [", w.rows, ", ", w.cols, "] needs ",
          w.cols);
  require(takes_recipe(w, x.recipe), "linear: these ", name_of(w.format), " weights cannot take ", name_of(x.recipe),
          " inputs");
  check_partitions(x, w);
  HB_ASSERT(!epilogue.swiglu || (!epilogue.residual.base && w.rows % 2 == 0));
  if (epilogue.bias) check.vector("bias", epilogue.bias, DType::f32, w.rows);
  if (!epilogue.lora_input) return;
  check.matrix("branch_input", epilogue.lora_input, x.dtype, x.rows, epilogue.lora_weight.cols());
  check.matrix("branch_weight", epilogue.lora_weight, x.dtype, w.rows, epilogue.lora_input.cols());
}

void check_result(Context& ctx, DType dtype, std::array<int64_t, 2> shape, const Epilogue& epilogue,
                  const Tensor& out) {
  Checks(ctx, "linear")
      .matrix("out", out, out.dtype() == DType::f32 && epilogue.is_plain() ? DType::f32 : dtype, shape[0], shape[1]);
  if (epilogue.residual.base) check_residual(ctx, epilogue.residual, out);
}

}  // namespace

Tensor linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue, Tensor out) {
  if (x.dtype == DType::f16) return convolve_f16(ctx, x.values, w, {}, epilogue, out);
  const Checks check(ctx, "linear");
  check_operands(check, x, w, epilogue);
  const int64_t cols = epilogue.swiglu ? w.rows / 2 : w.rows;
  if (!out) out = ctx.empty({x.rows, cols}, x.dtype);
  check_result(ctx, x.dtype, {x.rows, cols}, epilogue, out);
  if (x.rows == 0) return out;

  if (epilogue.is_plain()) {
    multiply(ctx, x, w, epilogue, out);
    return out;
  }
  const kernels::Backend& kernels = kernels::backend(ctx);
  if (plan_linear(ctx, x, w, epilogue).fuses_epilogue) {
    kernels.linear(ctx, {x, w, epilogue, out});
    return out;
  }
  const Tensor y = ctx.empty({x.rows, w.rows}, x.dtype);
  multiply(ctx, x, w, {epilogue.bias, epilogue.lora_input, epilogue.lora_weight}, y);
  if (epilogue.swiglu) {
    kernels.prepare(ctx, RowSource::swiglu(y), {}, {Recipe::wide, x.dtype, x.rows, cols, out});
  } else {
    kernels.add_residual(ctx, epilogue.residual, y, out);
  }
  return out;
}

bool try_linear_from(Context& ctx, const SourceGemm& gemm) {
  const auto& [x, w, epilogue, out, kept] = gemm;
  const Checks check(ctx, "linear");
  check_source(check, x);
  check_operands(check, {Recipe::wide, x.x.dtype(), x.rows(), x.cols(), x.x}, w, epilogue);
  check_result(ctx, x.x.dtype(), {x.rows(), epilogue.swiglu ? w.rows / 2 : w.rows}, epilogue, out);
  if (kept) check.matrix("the kept rows", kept, x.x.dtype(), x.rows(), x.cols());
  // Every block reads all of x.
  const bool overwrites_x = out.data() == x.x.data() || out.data() == x.other.data();
  return x.rows() > 0 && !overwrites_x && kernels::backend(ctx).try_linear_from(ctx, gemm);
}

LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) {
  if (x.dtype == DType::f16) return {.fuses_epilogue = true};
  LinearPlan plan = kernels::backend(ctx).plan_linear(ctx, x, w, epilogue);
  if (x.partitions.count > 1 && !plan.joins_partitions) plan.fuses_epilogue = false;
  return plan;
}

}  // namespace halfbyte::ops
