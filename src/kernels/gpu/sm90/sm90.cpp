#include "kernels/gpu/sm90/sm90.h"

#include "core/scalar.h"
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/pieces.h"
#include "kernels/gpu/sm80/cublas.h"
#include "kernels/recipes.h"
#include "kernels/vae.h"

namespace halfbyte::kernels {
namespace {

/// Our GEMM has one tile size. In bf16, cuBLASLt has better ones for a GEMM that would leave the GPU half empty
/// or a tile mostly unused.
bool prefers_own_gemm(const Context& ctx, DType operand, int64_t rows, int64_t outputs) {
  if (operand == DType::f32) return false;
  const bool fills_gpu = outputs >= 256 && ceil_div(rows, 128) * ceil_div(outputs, 256) >= ctx.gpu().multiprocessors;
  return operand != DType::bf16 || fills_gpu || !cublas::is_installed();
}

bool has_own_attention(const Heads& heads) {
  return heads.q.dtype() != DType::f32 && (heads.head_dim == sm90::kHeadDim || heads.head_dim == sm90::kNarrowHeadDim);
}

// At video sizes expanding the weight costs next to nothing, and the dense GEMM has every epilogue.
bool can_interleave(const Prepared& x) {
  return x.recipe == Recipe::e4m3_token && x.dtype == DType::bf16 && x.cols % kInterleavedGroup == 0 && x.rows <= 8192;
}

// It must not depend on what follows the GEMM, or fusing that would change the order of the sums.
bool takes_packed_gemm(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) {
  // On an H100 this wins from 32 to 2,048 bf16 rows. The limits lie around that range, and the one on the layer's size
  // is an estimate: none of them is a measured crossover.
  const bool gains_in_bf16 =
      x.recipe == Recipe::wide && x.dtype == DType::bf16 && x.rows > 16 && x.rows <= 2048 && w.rows * w.cols >= 1 << 22;
  return is_fp4(w.format) && (can_interleave(x) || gains_in_bf16) && w.rows % 2 == 0 && !epilogue.lora_input &&
         is_aligned(x.values);
}

}  // namespace

void Sm90::prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const {
  if (sm90::can_rotate_rows(source, form, out)) return sm90::rotate_rows(ctx, source, form, out);
  if (!sm90::try_quantize_e4m3(ctx, source, form, out)) Sm80::prepare(ctx, source, form, out);
}

LinearPlan Sm90::plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const {
  if (takes_packed_gemm(x, w, epilogue)) {
    return {.kernel = GemmKernel::packed_wgmma,
            .interleaved = can_interleave(x),
            .joins_partitions = true,
            .fuses_epilogue =
                !epilogue.swiglu && !epilogue.residual.gate && sm90::suits_packed_gemm(epilogue.residual.base),
            .scratch_bytes = kGemmScratchBytes};
  }
  LinearPlan plan = Sm80::plan_linear(ctx, x, w, epilogue);
  if (plan.kernel == GemmKernel::plain && x.dtype == DType::bf16 && suits_tiles(epilogue, w.rows)) {
    // The scratch stays that of bf16 operands, which a result that TMA cannot write falls back to.
    const bool is_e4m3 = x.recipe == Recipe::e4m3_token;
    if (is_e4m3) plan.kernel = GemmKernel::plain_e4m3;
    plan.fuses_epilogue = w.rows <= outputs_per_expansion(x, operand_dtype(x)) &&
                          prefers_own_gemm(ctx, is_e4m3 ? DType::e4m3 : operand_dtype(x), x.rows, w.rows);
  }
  plan.interleaved = can_interleave(x);
  return plan;
}

void Sm90::linear(Context& ctx, const Gemm& gemm) const {
  const auto& [given, w, epilogue, out] = gemm;
  const LinearPlan plan = plan_linear(ctx, given, w, epilogue);
  if (plan.kernel == GemmKernel::strips || plan.kernel == GemmKernel::eight_bit_mma) return Sm80::linear(ctx, gemm);
  const bool is_packed = plan.kernel == GemmKernel::packed_wgmma;
  const Prepared x = generic::in_order(ctx, given, is_packed && plan.interleaved);
  if (is_packed) {
    const Tensor target = sm90::suits_packed_gemm(out) ? out : ctx.empty(out.shape(), out.dtype());
    sm90::packed_gemm(ctx, {x, w, epilogue, target});
    if (target.data() != out.data()) ctx.copy(target, out);
  } else if (plan.kernel == GemmKernel::plain_e4m3 && out.dtype() == DType::bf16 && is_aligned(out)) {
    linear_expanded(ctx, {x, w, epilogue, out}, DType::e4m3);
  } else if (plan.kernel == GemmKernel::packed_mma) {
    sm80::packed_gemm(ctx, {x, w, epilogue, out});
  } else {
    Generic::linear(ctx, {x, w, epilogue, out});  // NOLINT(bugprone-parent-virtual-call): Sm80 would plan again
  }
}

void Sm90::dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                      const Tensor& out) const {
  if (suits_tiles(x, w, epilogue, out) && prefers_own_gemm(ctx, x.values.dtype(), out.rows(), w.values.rows()))
    return sm90::gemm(ctx, x, w, epilogue, out);
  Sm80::dense_gemm(ctx, x, w, epilogue, out);
}

void Sm90::convolve_f16(Context& ctx, const Convolution& work) const {
  if (!work.window.is_pointwise() || work.epilogue.residual.base) return Sm80::convolve_f16(ctx, work);
  sm90::gemm(ctx, {work.x, {}}, {work.w.codes, work.w.global_scales}, work.epilogue, work.out);
}

bool Sm90::offers(Context& /*ctx*/, AttentionMode mode, DType dtype, int64_t head_dim) const {
  return mode == AttentionMode::exact || sm80::can_quantize_heads(dtype, head_dim);
}

void Sm90::attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const {
  if (options.log_sums ? !suits_training(heads, {out}) : !has_own_attention(heads))
    return Sm80::attention(ctx, heads, options, out);
  if (options.mode != AttentionMode::exact)
    return sm90::attend(ctx, heads, sm80::quantize_heads(ctx, heads, options.transform, options.mode), options.mode,
                        out);
  const Heads readable{aligned(ctx, heads.q), aligned(ctx, heads.k), aligned(ctx, heads.v), heads.head_dim};
  if (!options.transform.is_identity()) transform_heads(ctx, readable, options.transform);
  if (options.log_sums) return sm90::attend_keeping(ctx, readable, {out, options.log_sums});
  sm90::attend_in_sequences(ctx, readable, 1, out);
}

bool Sm90::try_batched_attention(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out) const {
  if (!has_own_attention(heads) || !is_aligned(heads.q) || !is_aligned(heads.k) || !is_aligned(heads.v)) return false;
  sm90::attend_in_sequences(ctx, heads, sequences, out);
  return true;
}

void Sm90::tuned_attention_backward(Context& ctx, const AttentionBackward& operands) const {
  sm90::attention_backward(ctx, operands);
}

void Sm90::delta_scan(Context& ctx, const DeltaNetCall& call, const Tensor& convolved,
                      const ChunkRelations& relations) const {
  sm90::scan_chunks(ctx, call, convolved, relations);
}

}  // namespace halfbyte::kernels
