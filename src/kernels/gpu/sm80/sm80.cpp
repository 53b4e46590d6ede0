#include "kernels/gpu/sm80/sm80.h"
#include "core/error.h"
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/pieces.h"
#include "kernels/gpu/sm80/cublas.h"
#include "kernels/gpu/sm80/delta_net.h"

namespace halfbyte::kernels {
namespace {

// Above this, decoding the weight once for every 32 rows costs more than expanding it. Measured on an H100 with FP4,
// and assumed for 8-bit weights.
constexpr int64_t kMostPackedRows = 128;
// Multiply-adds. The library declines some small ragged shapes, where the generic GEMM costs nothing worth a
// message.
constexpr int64_t kNoticeableGemm = int64_t{1} << 32;

/// True for weights that need no more than their bytes decoded, as x's recipe has them.
bool is_read_as_stored(const Prepared& x, const QuantMatrix& w) {
  const bool has_type = w.codes.dtype() == DType::i8 || w.codes.dtype() == DType::e4m3;
  return has_type && w.block_cols == 0 && w.cols % 16 == 0 &&
         (x.recipe != Recipe::int8_hadamard || shares_rotation(w, x.recipe));
}

/// Data-centre Blackwell has much faster instructions than `mma.sync`, which cuBLASLt uses.
bool prefers_own_gemm(const Context& ctx) { return ctx.gpu().capability / 10 != 10 && ctx.gpu().capability / 10 != 11; }

bool is_tuned_for(const DeltaNetCall& call) {
  const DeltaNetSizes& sizes = call.weights.sizes;
  return sizes.key_dim == sm80::kDeltaHeadDim && sizes.value_dim == sm80::kDeltaHeadDim &&
         sizes.taps == sm80::kDeltaTaps && call.qkv.dtype() == DType::bf16 && is_aligned(call.qkv);
}

}  // namespace

LinearPlan Sm80::plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const {
  if (is_fp4(w.format) && x.rows <= kMostPackedRows && operand_dtype(x) == DType::bf16) {
    return {.kernel = GemmKernel::packed_mma,
            .fuses_epilogue = !epilogue.swiglu || w.rows / 2 % kTileRows == 0,
            .scratch_bytes = kGemmScratchBytes};
  }
  if (is_read_as_stored(x, w) && x.rows <= kMostPackedRows && x.dtype == DType::bf16)
    return {
        .kernel = GemmKernel::eight_bit_mma, .fuses_epilogue = !epilogue.swiglu, .scratch_bytes = kGemmScratchBytes};
  LinearPlan plan = Generic::plan_linear(ctx, x, w, epilogue);
  plan.fuses_epilogue = operand_dtype(x) == DType::i8 && x.dtype == DType::bf16 && suits_tiles(epilogue, w.rows) &&
                        w.rows <= outputs_per_expansion(x, DType::i8);
  return plan;
}

bool Sm80::suits_tiles(const Epilogue& epilogue, int64_t outputs) {
  const int64_t out_cols = epilogue.swiglu ? outputs / 2 : outputs;
  return out_cols % 8 == 0 && is_aligned(epilogue.lora_input) && is_aligned(epilogue.lora_weight) &&
         is_aligned(epilogue.residual.base) && is_aligned(epilogue.residual.gate);
}

bool Sm80::suits_tiles(const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out) {
  return is_aligned(x.values) && is_aligned(w.values) && suits_tiles(epilogue, w.values.rows()) &&
         out.dtype() == DType::bf16 && is_aligned(out) &&
         (!epilogue.lora_input || epilogue.lora_input.dtype() == DType::bf16);
}

void Sm80::linear(Context& ctx, const Gemm& gemm) const {
  const GemmKernel kernel = plan_linear(ctx, gemm.x, gemm.w, gemm.epilogue).kernel;
  if (kernel == GemmKernel::packed_mma) return sm80::packed_gemm(ctx, gemm);
  if (kernel == GemmKernel::eight_bit_mma) return sm80::eight_bit_gemm(ctx, gemm);
  Generic::linear(ctx, gemm);
}

void Sm80::dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                      const Tensor& out) const {
  if (x.values.dtype() == DType::i8 && prefers_own_gemm(ctx) && suits_tiles(x, w, epilogue, out) &&
      epilogue.lora_input.cols() % 8 == 0)
    return sm80::int8_gemm(ctx, x, w, epilogue, out);
  const bool is_gemm_alone = epilogue.is_plain() && !epilogue.bias && !epilogue.lora_input && !x.scales && !w.scales;
  if (is_gemm_alone && cublas::try_multiply(ctx, x.values, w.values, out)) return;
  Generic::dense_gemm(ctx, x, w, epilogue, out);
}

void Sm80::multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  if (cublas::try_multiply(ctx, a, b, sums)) return;
  if (sums.size() * a.cols() >= kNoticeableGemm) {
    fall_back(ctx, "a dense GEMM",
              cat("cuBLASLt has no ", name_of(a.dtype()), " kernel for ", a.rows(), " rows, ", b.rows(),
                  " outputs and ", a.cols(), " inputs; another --precision may be much faster"),
              "the generic GEMM");
  }
  Generic::multiply(ctx, a, b, sums);
}

bool Sm80::try_linear_from(Context& /*ctx*/, const SourceGemm& /*gemm*/) const { return false; }
bool Sm80::try_mix_experts(Context& /*ctx*/, const ExpertMix& /*mix*/) const { return false; }
bool Sm80::try_attention_step(Context& /*ctx*/, const AttentionStep& /*step*/, const Tensor& /*out*/) const {
  return false;
}

bool Sm80::offers_f16(Context& ctx) const { return prefers_own_gemm(ctx); }

void Sm80::delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const {
  if (is_tuned_for(call) && call.runs() == 1 && !call.is_tentative()) return sm80::convolve_run(ctx, call, convolved);
  Generic::delta_convolve(ctx, call, convolved);
}

void Sm80::delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const {
  if (!is_tuned_for(call) || call.runs() > 1 || call.is_tentative())
    return Generic::delta_rule(ctx, call, convolved, gates);
  delta_scan(ctx, call, convolved, sm80::relate_chunks(ctx, call, convolved, gates));
}

bool Sm80::try_delta_step(Context& ctx, const DeltaNetCall& call, const Tensor& x) const {
  const Tensor& gates = call.weights.gates.codes;
  const int64_t most_rows = call.is_tentative() ? sm80::kMostTentativeRows : 1;
  if (!is_tuned_for(call) || call.run_rows() > most_rows || gates.dtype() != DType::bf16 || !is_aligned(gates) ||
      !is_aligned(x))
    return false;
  sm80::delta_step(ctx, call, x);
  return true;
}

void Sm80::delta_scan(Context& ctx, const DeltaNetCall& call, const Tensor& convolved,
                      const ChunkRelations& relations) const {
  sm80::scan_chunks(ctx, call, convolved, relations);
}

bool Sm80::suits_training(const Heads& heads, std::initializer_list<Tensor> others) {
  return heads.q.dtype() == DType::bf16 && heads.head_dim == kTunedHeadDim && is_aligned(heads.q) &&
         is_aligned(heads.k) && is_aligned(heads.v) && std::ranges::all_of(others, is_aligned);
}

void Sm80::attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                              const Heads& gradients) const {
  if (!suits_training(heads, {d_out, gradients.q, gradients.k, gradients.v}))
    return Generic::attention_backward(ctx, heads, attended, d_out, gradients);
  tuned_attention_backward(ctx, {heads, d_out, generic::query_statistics(ctx, attended, d_out), gradients});
}

void Sm80::tuned_attention_backward(Context& ctx, const AttentionBackward& operands) const {
  sm80::attention_backward(ctx, operands);
}

}  // namespace halfbyte::kernels
