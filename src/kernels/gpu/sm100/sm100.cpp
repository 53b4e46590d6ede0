#include "kernels/gpu/sm100/sm100.h"

#include "core/error.h"
#include "core/out_of_memory.h"
#include "kernels/gpu/pieces.h"
#include "kernels/gpu/sm80/cublas.h"

namespace halfbyte::kernels {
namespace {

Prepared for_rows(const Prepared& x, int64_t begin, int64_t end) {
  const auto own = [&](const Tensor& all) { return all.slice_rows(begin, end); };
  return {x.recipe, x.dtype, end - begin, x.cols, own(x.values), own(x.block_scales), own(x.row_scales)};
}

/// Returns false if the library failed.
bool try_multiply(Context& ctx, const BlockScaled& x, const BlockScaled& w, const Tensor& sums) {
  const BlockScaledGemm& stand_in = ctx.backend_state<BlockScaledGemm>();
  try {
    stand_in ? stand_in(ctx, x, w, sums) : cublas::multiply_block_scaled(ctx, x, w, sums);
    return true;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fall_back(ctx, "the FP4 GEMM", error.what(), "a dense GEMM of the same values");
    return false;
  }
}

}  // namespace

LinearPlan Sm100::plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const {
  LinearPlan plan = Sm80::plan_linear(ctx, x, w, epilogue);
  if (plan.kernel != GemmKernel::plain || x.recipe != Recipe::nvfp4 || w.format != Format::nvfp4) return plan;
  plan.kernel = GemmKernel::block_scaled;
  plan.fuses_epilogue = w.rows <= outputs_per_expansion(x, operand_dtype(x));
  return plan;
}

void Sm100::linear(Context& ctx, const Gemm& gemm) const {
  const auto& [x, w, epilogue, out] = gemm;
  if (plan_linear(ctx, x, w, epilogue).kernel != GemmKernel::block_scaled) return Sm80::linear(ctx, gemm);
  // No more than the dense GEMM expands at once, so that it can take over any piece.
  const int64_t outputs_at_once = outputs_per_expansion(x, operand_dtype(x));
  const bool is_whole = outputs_at_once >= w.rows;
  for (int64_t first = 0; first < w.rows; first += outputs_at_once) {
    const int64_t last = std::min(w.rows, first + outputs_at_once);
    const QuantMatrix some_outputs = w.slice_rows(first, last);
    const BlockScaled weights = arrange_block_scaled(ctx, some_outputs);
    const Epilogue part = is_whole ? epilogue : for_outputs(epilogue, first, last);
    const Tensor target = is_whole ? out : out.slice_cols(first, last);
    const int64_t rows_at_once = rows_per_sums(last - first, epilogue);
    for (int64_t begin = 0; begin < x.rows; begin += rows_at_once) {
      const int64_t end = std::min(x.rows, begin + rows_at_once);
      multiply_piece(ctx,
                     {for_rows(x, begin, end), some_outputs, for_rows(part, begin, end), target.slice_rows(begin, end)},
                     weights);
    }
  }
}

void Sm100::multiply_piece(Context& ctx, const Gemm& piece, const BlockScaled& weights) const {
  const auto& [x, w, epilogue, out] = piece;
  const BlockScaled input = arrange_block_scaled(ctx, x, weights);
  const Tensor sums = ctx.empty({input.codes.rows(), weights.codes.rows()}, DType::f32);
  if (!try_multiply(ctx, input, weights, sums)) return linear_expanded(ctx, piece, operand_dtype(x));
  const Tensor lora_sums = epilogue.lora_input ? ctx.empty({x.rows, w.rows}, DType::f32) : Tensor();
  if (lora_sums) multiply(ctx, epilogue.lora_input, epilogue.lora_weight, lora_sums);
  generic::finish(ctx, sums, lora_sums, input.row_factors, weights.row_factors, epilogue, out);
}

}  // namespace halfbyte::kernels
