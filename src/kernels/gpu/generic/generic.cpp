// The entries that take several launches: preparing an input, and a linear layer as expansion and a dense GEMM, cut
// into pieces that bound the scratch memory.
#include <algorithm>

#include "core/error.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/pieces.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels {
namespace {

// This holds H3's largest weight in bf16 whole.
constexpr int64_t kExpandedBytes = int64_t{320} << 20;

}  // namespace

DType Generic::operand_dtype(const Prepared& x) {
  if (x.recipe == Recipe::int8_hadamard) return DType::i8;
  return x.recipe == Recipe::int8_block ? DType::f32 : x.dtype;
}

int64_t Generic::outputs_per_expansion(const Prepared& x, DType operand) {
  return rows_within(kExpandedBytes, padded_cols(x.recipe, x.cols) * element_bytes(operand));
}

void Generic::prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const {
  if (!form.rotations) {
    if (!source.other) return generic::produce_rows(ctx, source, form, out);
    if (generic::try_gated_rows(ctx, source, form, out)) return;
  }
  Prepared rest = out;
  rest.source = {};
  if (source.kind != RowSource::Kind::plain) {
    const Tensor rows = out.source ? out.source : ctx.empty({out.rows, out.cols}, out.dtype);
    prepare(ctx, source, {}, {Recipe::wide, out.dtype, out.rows, out.cols, rows});
    return prepare(ctx, RowSource::plain(rows), form, rest);
  }
  if (out.recipe == Recipe::wide) return generic::apply_givens(ctx, source.x, form.rotations, out.values);
  rest.rows *= out.partitions.count;
  rest.dtype = DType::f32;
  const Tensor rotated = ctx.empty({rest.rows, out.cols}, DType::f32);
  generic::apply_givens(ctx, source.x, form.rotations, rotated);
  generic::produce_rows(ctx, RowSource::plain(rotated), {out.recipe}, rest);
}

LinearPlan Generic::plan_expanded(const Prepared& x, const QuantMatrix& w, DType operand) {
  const int64_t outputs = std::min(w.rows, outputs_per_expansion(x, operand));
  return {.scratch_bytes = outputs * padded_cols(x.recipe, x.cols) * element_bytes(operand) + kGemmScratchBytes};
}

LinearPlan Generic::plan_linear(Context& /*ctx*/, const Prepared& x, const QuantMatrix& w,
                                const Epilogue& /*epilogue*/) const {
  return plan_expanded(x, w, operand_dtype(x));
}

void Generic::linear(Context& ctx, const Gemm& gemm) const {
  if (!generic::try_gemv(ctx, gemm)) linear_expanded(ctx, gemm, operand_dtype(gemm.x));
}

void Generic::linear_expanded(Context& ctx, const Gemm& gemm, DType operand) const {
  const auto& [x, w, epilogue, out] = gemm;
  const int64_t outputs_at_once =
      w.codes.dtype() == operand && w.format == Format::dense ? w.rows : outputs_per_expansion(x, operand);
  const int64_t rows_at_once =
      x.values.dtype() == operand ? x.rows : rows_within(kRowScratchBytes, x.cols * element_bytes(operand));
  const bool is_whole = outputs_at_once >= w.rows;
  HB_ASSERT(is_whole || !epilogue.swiglu);
  for (int64_t first = 0; first < w.rows; first += outputs_at_once) {
    const int64_t last = std::min(w.rows, first + outputs_at_once);
    const DenseOperand weights = expand(ctx, w.slice_rows(first, last), x.recipe, operand);
    const Epilogue part = is_whole ? epilogue : for_outputs(epilogue, first, last);
    const Tensor target = is_whole ? out : out.slice_cols(first, last);
    for (int64_t begin = 0; begin < x.rows; begin += rows_at_once) {
      const int64_t end = std::min(x.rows, begin + rows_at_once);
      dense_gemm(ctx, generic::widen(ctx, x, begin, end, operand), weights, for_rows(part, begin, end),
                 target.slice_rows(begin, end));
    }
  }
}

void Generic::dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                         const Tensor& out) const {
  const int64_t outputs = w.values.rows();
  const int64_t rows_at_once = rows_per_sums(outputs, epilogue);
  for (int64_t begin = 0; begin < out.rows(); begin += rows_at_once) {
    const int64_t end = std::min(out.rows(), begin + rows_at_once);
    const Epilogue part = for_rows(epilogue, begin, end);
    const Tensor sums = ctx.empty({end - begin, outputs}, x.values.dtype() == DType::i8 ? DType::i32 : DType::f32);
    multiply(ctx, x.values.slice_rows(begin, end), w.values, sums);
    const Tensor lora_sums = part.lora_input ? ctx.empty(sums.shape(), DType::f32) : Tensor();
    if (lora_sums) multiply(ctx, part.lora_input, part.lora_weight, lora_sums);
    generic::finish(ctx, sums, lora_sums, x.scales.slice_rows(begin, end), w.scales, part, out.slice_rows(begin, end));
  }
}

}  // namespace halfbyte::kernels
