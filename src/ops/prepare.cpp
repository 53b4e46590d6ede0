#include "ops/prepare.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/recipes.h"
#include "ops/checks.h"

namespace halfbyte::ops {
namespace {

void check_second_operands(const Checks& check, const RowSource& source) {
  using enum RowSource::Kind;
  if (source.kind != add_norm && source.kind != gate && source.kind != gated_norm) return;
  check.matrix(source.kind == add_norm ? "residual" : "gate", source.other, source.x.dtype(), source.rows(),
               source.cols());
  if (source.kind == add_norm) {
    check.matrix("sum", source.sum, source.x.dtype(), source.rows(), source.cols());
    require(source.rows() == 0 || (source.sum.data() != source.x.data() && source.sum.data() != source.other.data()),
            "prepare: the sum cannot be written over x or the residual");
  }
  if (source.kind == gated_norm) {
    check.vector("gain", source.gain, DType::f32, source.gain.size());
    require(source.gain.size() > 0 && source.cols() % source.gain.size() == 0, "prepare: x is ", source.x.shape(),
            ", whose rows are not whole heads of the gain's ", source.gain.size(), " channels");
  }
}

void check_rotations(const Checks& check, const InputForm& form, int64_t cols) {
  const Rotations& rotations = form.rotations;
  const int count = rotations.partitions.count;
  HB_ASSERT(!form.channel_scales && count >= 1 && count <= Partitions::kMost);
  check.matrix("the rotations' channel_scales", rotations.channel_scales, DType::f32, count, cols);
  check.matrix("the rotations' pairs", rotations.pairs, DType::u8, count, rotations.rounds() * cols);
  check.matrix("the rotations' turns", rotations.turns, DType::f32, count, rotations.rounds() * cols);
  if (rotations.shuffles) check.on_device("the rotations' routes", rotations.shuffles);
}

void allocate_results(Context& ctx, Prepared& out) {
  const int64_t rows = out.partitions.count * out.rows;
  const auto matrix = [&](int64_t cols, DType dtype) { return ctx.empty({rows, cols}, dtype); };
  const int64_t cols = padded_cols(out.recipe, out.cols);
  const int block = out.recipe == Recipe::mxfp4 ? kMxBlock : kNvfp4Block;
  require(out.recipe == Recipe::wide || out.cols % block == 0, "prepare: ", name_of(out.recipe),
          " needs a multiple of ", block, " columns, not ", out.cols);
  switch (out.recipe) {
    case Recipe::wide:
      out.values = matrix(cols, out.dtype);
      break;
    case Recipe::int8_block:
      out.values = matrix(cols, DType::i8);
      out.block_scales = matrix(cols / kInt8Block, DType::f32);
      break;
    case Recipe::int8_hadamard:
    case Recipe::e4m3_token:
      out.values = matrix(cols, out.recipe == Recipe::e4m3_token ? DType::e4m3 : DType::i8);
      out.row_scales = ctx.empty({rows}, DType::f32);
      break;
    case Recipe::nvfp4:
      out.values = matrix(cols / 2, DType::u8);
      out.block_scales = matrix(cols / block, DType::e4m3);
      out.row_scales = ctx.empty({rows}, DType::f32);
      break;
    case Recipe::mxfp4:
      out.values = matrix(cols / 2, DType::u8);
      out.block_scales = matrix(cols / block, DType::e8m0);
      break;
  }
}

Prepared rotate_then_quantize(Context& ctx, const RowSource& source, const InputForm& form) {
  const Prepared rotated = prepare(ctx, source, {.keep_source = form.keep_source, .rotations = form.rotations});
  Prepared out = rotated;
  out.recipe = form.recipe;
  allocate_results(ctx, out);
  for (int p = 0; p < out.partitions.count && out.rows > 0; ++p) {
    Prepared copy = out.copy(p);
    copy.source = {};
    kernels::backend(ctx).prepare(ctx, RowSource::plain(rotated.copy(p).values), {form.recipe, {}, form.global_scale},
                                  copy);
  }
  return out;
}

}  // namespace

void check_source(const Checks& check, const RowSource& source) {
  check.activations("x", source.x);
  require(source.kind != RowSource::Kind::swiglu || source.x.cols() % 2 == 0, "swiglu: x is ", source.x.shape(),
          ", which has no two equal halves");
  check_second_operands(check, source);
  if (source.kind == RowSource::Kind::norm || source.kind == RowSource::Kind::add_norm)
    check.vector("gain", source.gain, DType::f32, source.cols());
  const Modulation& modulation = source.modulation;
  if (!modulation.scale) return;
  HB_ASSERT(source.kind == RowSource::Kind::norm);
  check.matrix("scale", modulation.scale, source.x.dtype(), Checks::kAny, source.cols());
  check.matrix("shift", modulation.shift, source.x.dtype(), modulation.scale.rows(), source.cols());
  check.vector("table_rows", modulation.table_rows, DType::i32, source.rows());
}

Prepared prepare(Context& ctx, const RowSource& source, const InputForm& form) {
  const Checks check(ctx, "prepare");
  const bool is_plain = source.kind == RowSource::Kind::plain;
  const bool keeps_values = form.recipe == Recipe::wide && !form.channel_scales && !form.rotations;
  is_plain&& keeps_values ? check.activations_or_f16("x", source.x) : check_source(check, source);
  if (form.channel_scales) check.vector("channel_scales", form.channel_scales, DType::f32, source.cols());
  if (form.rotations) {
    check_rotations(check, form, source.cols());
    if (form.recipe != Recipe::wide && form.recipe != Recipe::e4m3_token)
      return rotate_then_quantize(ctx, source, form);
  }

  Prepared out{form.recipe, source.x.dtype(), source.rows(), source.cols()};
  if (form.rotations) out.partitions = form.rotations.partitions;
  if (is_plain && keeps_values) {
    out.values = source.x;
  } else {
    allocate_results(ctx, out);
    if (form.rates_rows && form.recipe == Recipe::int8_hadamard) out.coarseness = ctx.empty({out.rows}, DType::f32);
    out.interleaved = form.any_order && kernels::backend(ctx).plan_linear(ctx, out, {}, {}).interleaved;
    if (form.keep_source && !is_plain && !keeps_values) out.source = ctx.empty({out.rows, out.cols}, out.dtype);
    if (out.rows > 0) kernels::backend(ctx).prepare(ctx, source, form, out);
  }
  if (form.keep_source && !out.source) out.source = is_plain ? source.x : out.values;
  return out;
}

Tensor materialize(Context& ctx, const RowSource& source) { return prepare(ctx, source).values; }

}  // namespace halfbyte::ops
