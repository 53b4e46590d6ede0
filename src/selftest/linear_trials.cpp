#include <map>
#include <span>
#include <tuple>

#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "ops/repack.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

/// The input is `copies` times the same `rows` rows, so that the reference's few rows check all of a large GEMM.
struct Size {
  int64_t rows, copies, outputs, inputs;
};

// On Hopper, the first three take the packed GEMMs at several tile heights, and the last fills the GPU.
constexpr Size kLargeSizes[] = {
    {1, 1, 2056, 2048}, {13, 1, 1090, 4160}, {61, 1, 2056, 2048}, {61, 4, 2056, 2048}, {61, 37, 2312, 1312}};
// On a GPU, the first three take each height of the packed GEMM, and the last one cuBLASLt.
constexpr Size kSmallSizes[] = {{1, 1, 136, 1088}, {13, 1, 72, 160}, {7, 5, 40, 160}, {19, 7, 72, 288}};

double bound_of(const Plan& plan, Format format, Recipe recipe) {
  if (format == Format::fp8) return plan.bound(1e-5, 4e-3);
  return plan.bound(1e-5, recipe == Recipe::e4m3_token ? 2e-3 : 5e-4);
}

Tensor repeated(const Tensor& rows, int64_t copies) { return join_rows(std::vector(copies, rows)); }

/// Quantised by the reference, so that both sides multiply the same values.
Prepared input(const Side& side, const Size& size, DType dtype, Recipe recipe) {
  const Tensor x = repeated(random_normal({size.rows, size.inputs}, dtype, 1), size.copies);
  return move_to(ops::prepare(side.reference, RowSource::plain(x), {recipe}), side.ctx.device());
}

/// Drawing a large matrix takes longer than its trial, so trials share them.
class Matrices {
 public:
  const QuantMatrix& get(Format format, const Size& size) {
    QuantMatrix& matrix = drawn_[{format, size.outputs, size.inputs}];
    if (!matrix.codes) matrix = random_matrix(format, size.outputs, size.inputs);
    return matrix;
  }

 private:
  std::map<std::tuple<Format, int64_t, int64_t>, QuantMatrix> drawn_;
};

Trial gemm_trial(const std::shared_ptr<Matrices>& matrices, Format format, Recipe recipe, DType dtype, Size size,
                 double bound) {
  const auto setup = [=](const Side& side, int64_t copies) -> Step {
    const Prepared x = input(side, {size.rows, copies, size.outputs, size.inputs}, dtype, recipe);
    const QuantMatrix w = side.put(matrices->get(format, size));
    return [=](Context& ctx) { return Results{ops::linear(ctx, x, w)}; };
  };
  return {cat("linear ", name_of(format), " ", name_of(recipe), " ", name_of(dtype), " ", size.rows * size.copies, "x",
              size.outputs, "x", size.inputs),
          bound, [=](const Side& side) { return setup(side, size.copies); },
          [=](const Side& side) {
            return Results{repeated(setup({side.reference, side.reference}, 1)(side.reference)[0], size.copies)};
          }};
}

Step with_lora(const Side& side, Recipe recipe, int64_t rows) {
  const Prepared x = input(side, {rows, 1, 136, 96}, side.ctx.dtype(), recipe);
  const QuantMatrix w = side.put(random_matrix(Format::nvfp4, 136, 96));
  const Epilogue epilogue{side.floats({136}), side.activations({rows, 8}), side.activations({136, 8})};
  return [=](Context& ctx) { return Results{ops::linear(ctx, x, w, epilogue)}; };
}

/// SwiGLU and a gated residual: in the GEMM's epilogue, or as operations of their own, which give the same bits.
Step with_epilogues(const Side& side, Recipe recipe, const Size& size, bool is_fused) {
  const Prepared x = input(side, size, side.ctx.dtype(), recipe);
  const QuantMatrix w = side.put(random_matrix(Format::nvfp4, size.outputs, size.inputs));
  const Residual residual{side.activations({size.rows, size.outputs}), side.activations({3, size.outputs}, 2),
                          side.put(random_indices(size.rows, 3))};
  return [=](Context& ctx) -> Results {
    if (is_fused) return {ops::linear(ctx, x, w, {.swiglu = true}), ops::linear(ctx, x, w, {.residual = residual})};
    const Tensor y = ops::linear(ctx, x, w);
    return {ctx.download(ops::materialize(ctx, RowSource::swiglu(y))),
            ctx.download(ops::add_residual(ctx, residual, y))};
  };
}

/// A norm with SwiGLU, and a gated norm with a residual: in one launch each where there is one, or else in steps.
Step from_sources(const Side& side, const QuantMatrix& matrix, bool is_fused) {
  const Tensor x = side.activations({3, matrix.cols});
  const RowSource norm = RowSource::norm(x, side.floats({matrix.cols}, 1), 1e-6F);
  const RowSource gated = RowSource::gated_norm(x, side.activations(x.shape(), 2), side.floats({64}, 3), 1e-6F);
  const Residual residual{side.activations({3, matrix.rows}, 4)};
  return [=, w = side.put(matrix)](Context& ctx) {
    const auto run = [&](const RowSource& source, const Epilogue& epilogue) {
      const Prepared rows = ops::prepare(ctx, source);
      const Tensor out = ctx.empty({3, epilogue.swiglu ? w.rows / 2 : w.rows}, x.dtype());
      if (!is_fused || ops::plan_linear(ctx, rows, w, epilogue).kernel != GemmKernel::strips ||
          !ops::try_linear_from(ctx, {source, w, epilogue, out, {}}))
        ops::linear(ctx, rows, w, epilogue, out);
      return ctx.download(out);
    };
    return Results{run(norm, {.swiglu = true}), run(gated, {.residual = residual})};
  };
}

/// Merged layers that each read their own input, in the order of columns that the kernels like best.
Step partitioned(const Side& side, Recipe recipe, const Size& size) {
  const Tensor copies = side.activations({3 * size.rows, size.inputs});
  const QuantMatrix w = side.put(random_matrix(Format::mxfp4, size.outputs, size.inputs));
  const Epilogue epilogue{.bias = side.floats({size.outputs}),
                          .residual = {side.activations({size.rows, size.outputs})}};
  return [=](Context& ctx) {
    Prepared x = ops::prepare(ctx, RowSource::plain(copies), {.recipe = recipe, .any_order = true});
    x.rows = size.rows;
    x.partitions = {3, {288, 320, size.outputs}};
    return Results{ops::linear(ctx, x, w, epilogue)};
  };
}

void add_gemms(Plan& plan, const std::shared_ptr<Matrices>& matrices, const Size& size) {
  const DType dtype = plan.ctx.dtype();
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    for (const Recipe recipe : plan.recipes)
      plan.add(gemm_trial(matrices, format, recipe, dtype, size, bound_of(plan, format, recipe)));
  }
  for (const Format format : {Format::fp8, Format::mxfp8, Format::int8, Format::dense})
    plan.add(gemm_trial(matrices, format, Recipe::wide, dtype, size, bound_of(plan, format, Recipe::wide)));
  // Some layers stay in f32 whatever the dtype.
  if (dtype != DType::f32) plan.add(gemm_trial(matrices, Format::dense, Recipe::wide, DType::f32, size, 1e-5));
}

void add_epilogues(Plan& plan, Recipe recipe) {
  const double bound = bound_of(plan, Format::nvfp4, recipe);
  for (const int64_t rows : {5, 133}) {
    plan.add({cat("linear with bias and LoRA, ", name_of(recipe), ", ", rows, " rows"), bound,
              [=](const Side& side) { return with_lora(side, recipe, rows); }});
  }
  for (const Size size : {Size{3, 1, 128, 96}, plan.is_large ? Size{300, 1, 656, 160} : Size{133, 1, 80, 64}}) {
    plan.add({cat("linear with fused epilogues, ", name_of(recipe), ", ", size.rows, " rows"), 0,
              [=](const Side& side) { return with_epilogues(side, recipe, size, true); },
              [=](const Side& side) { return with_epilogues(side, recipe, size, false)(side.ctx); }});
  }
  if (recipe != Recipe::wide && recipe != Recipe::e4m3_token) return;
  const Size size = plan.is_large ? Size{130, 1, 1410, 3072} : Size{9, 1, 354, 128};
  plan.add({cat("linear in partitions, ", name_of(recipe)), bound,
            [=](const Side& side) { return partitioned(side, recipe, size); }});
}

/// Integer and FP8 weights under the recipes that they take, on both sides of the limit for few rows.
void add_eight_bit_gemms(Plan& plan, int64_t rows) {
  const auto add = [&](std::string_view name, const QuantMatrix& matrix) {
    for (const Recipe recipe : plan.recipes) {
      if (!takes_recipe(matrix, recipe)) continue;
      plan.add({cat("linear ", name, " ", name_of(recipe), ", ", rows, " rows"), bound_of(plan, matrix.format, recipe),
                [=](const Side& side) -> Step {
                  const Prepared x = input(side, {rows, 1, matrix.rows, matrix.cols}, side.ctx.dtype(), recipe);
                  return [x, w = side.put(matrix)](Context& ctx) { return Results{ops::linear(ctx, x, w)}; };
                }});
    }
  };
  for (const Format format : {Format::int8, Format::int6, Format::int4})
    add(cat(name_of(format), " ConvRot"), as_convrot(random_matrix(format, 40, 512)));
  add("fp8 without blocks", without_block_scales(random_matrix(Format::fp8, 40, 160)));
}

/// Any bytes are valid codes, and a matrix of one swizzled tile of rows has as many scales in either order.
Step repacking(const Side& side, Format format, bool as_comfy) {
  const auto bytes = [](const Tensor& all) { return all.reinterpret(DType::u8, {all.bytes()}); };
  const QuantMatrix source = side.put(random_matrix(format, 128, 384));
  const QuantMatrix target = side.put(random_matrix(format, 128, 384, 1));
  return [=](Context& ctx) {
    ops::repack(ctx, {bytes(source.codes), bytes(source.block_scales), as_comfy, as_comfy}, target);
    return Results{bytes(target.codes), bytes(target.block_scales), target.e4m3_units};
  };
}

/// Two matrices, which go to the halves of one target in reverse order.
Step repacking_batch(const Side& side) {
  constexpr int64_t kRows = 64;
  const auto bytes = [](const Tensor& all) { return all.reinterpret(DType::u8, {all.bytes()}); };
  const QuantMatrix source = side.put(random_matrix(Format::nvfp4, 2 * kRows, 96));
  const int64_t half_bytes = source.bytes() / 2;
  const Tensor offsets = Tensor::zeros({2}, DType::i64);
  *offsets.data<int64_t>() = half_bytes;
  const ops::StoredFp4 stored{bytes(source.codes),  bytes(source.block_scales), false, false,
                              source.global_scales, side.put(offsets)};
  const Tensor both = side.put(Tensor::zeros({2 * half_bytes}, DType::u8));
  QuantMatrix target = source.slice_rows(0, kRows);
  int64_t begin = 0;
  for (Tensor* tensor : target.tensors()) {
    *tensor = both.slice_rows(begin, half_bytes).reinterpret(tensor->dtype(), tensor->shape());
    begin += tensor->bytes();
  }
  return [=](Context& ctx) {
    ops::repack(ctx, stored, target);
    return Results{both};
  };
}

}  // namespace

void add_linear_trials(Plan& plan) {
  const auto matrices = std::make_shared<Matrices>();
  for (const Size& size : plan.is_large ? std::span<const Size>(kLargeSizes) : std::span<const Size>(kSmallSizes))
    add_gemms(plan, matrices, size);
  for (const Format format : kDecodeFormats) {
    const QuantMatrix w = decode_matrix(format, 96, 2368);
    plan.add({cat("linear with its input, ", name_of(format)), 0,
              [=](const Side& side) { return from_sources(side, w, true); },
              [=](const Side& side) { return from_sources(side, w, false)(side.ctx); }});
  }
  for (const int64_t rows : {3, 13, 35, 133}) add_eight_bit_gemms(plan, rows);
  for (const Recipe recipe : plan.recipes) {
    if (recipe != Recipe::mxfp4) add_epilogues(plan, recipe);
  }
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    for (const bool as_comfy : {false, true}) {
      plan.add({cat("repack ", name_of(format), as_comfy ? ", swizzled" : ""), 0,
                [=](const Side& side) { return repacking(side, format, as_comfy); }});
    }
  }
  plan.add({"repack a batch", 0, repacking_batch});
}

}  // namespace halfbyte::selftest
