// The linear layer as expansion followed by a dense product, cut into pieces so that scratch memory is bounded.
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

void Generic::linear(Context& ctx, const Product& product) const {
  if (!generic::try_gemv(ctx, product)) linear_expanded(ctx, product, operand_dtype(product.x));
}

void Generic::linear_expanded(Context& ctx, const Product& product, DType operand) const {
  const auto& [x, w, epilogue, out] = product;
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
      dense_product(ctx, generic::widen(ctx, x, begin, end, operand), weights, for_rows(part, begin, end),
                    target.slice_rows(begin, end));
    }
  }
}

void Generic::dense_product(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                            const Tensor& out) const {
  const int64_t outputs = w.values.rows();
  const int64_t rows_at_once = rows_per_sums(outputs, epilogue);
  for (int64_t begin = 0; begin < out.rows(); begin += rows_at_once) {
    const int64_t end = std::min(out.rows(), begin + rows_at_once);
    const Epilogue part = for_rows(epilogue, begin, end);
    const Tensor sums = ctx.empty({end - begin, outputs}, x.values.dtype() == DType::i8 ? DType::i32 : DType::f32);
    multiply(ctx, x.values.slice_rows(begin, end), w.values, sums);
    const Tensor branch_sums = part.branch_input ? ctx.empty(sums.shape(), DType::f32) : Tensor();
    if (branch_sums) multiply(ctx, part.branch_input, part.branch_weight, branch_sums);
    generic::finish(ctx, sums, branch_sums, x.scales.slice_rows(begin, end), w.scales, part,
                    out.slice_rows(begin, end));
  }
}

}  // namespace halfbyte::kernels
