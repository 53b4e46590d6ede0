#pragma once

#include "kernels/gpu/generic/generic.h"

namespace halfbyte::kernels {

/// The training kernels take bf16 heads of this size.
constexpr int kTunedHeadDim = 128;

/// For each value head and chunk of a delta net's run; delta_chunks.cuh has the formulas.
struct ChunkRelations {
  Tensor matrices;  ///< bf16 [heads * chunks * 64, 128]: T, then P
  Tensor fades;
};

/// Tensor-core kernels for sm_80 and every later GPU: `mma.sync` for attention, small GEMMs and int8 ones,
/// and cuBLASLt for the other GEMMs.
class Sm80 : public Generic {
 public:
  LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w,
                         const Epilogue& epilogue) const override;
  void linear(Context& ctx, const Gemm& gemm) const override;
  bool try_linear_from(Context& ctx, const SourceGemm& gemm) const override;
  bool try_attention_step(Context& ctx, const AttentionStep& step, const Tensor& out) const override;
  void cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window, const Tensor& sinks, const Tensor& out) const override;
  bool offers(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) const override;
  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override;
  void block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                              const Tensor& out) const override;
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  void indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const override;
  bool try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const override;
  void delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override;
  void delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override;
  bool try_delta_step(Context& ctx, const DeltaNetCall& call, const Tensor& x) const override;
  void expert_gemm(Context& ctx, const ExpertGemm& gemm) const override;
  bool try_mix_experts(Context& ctx, const ExpertMix& mix) const override;
  bool offers_f16(Context& ctx) const override;
  void convolve_f16(Context& ctx, const Convolution& work) const override;
  void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                          const Heads& gradients) const override;

 protected:
  /// True for aligned bf16 heads of 512 that turn their last 64 values, over bf16 or FP8 rows.
  static bool has_real_sizes(const IndexedAttention& attention);
  /// True for heads that the training kernels take, if they and `others` are aligned.
  static bool suits_training(const Heads& heads, std::initializer_list<Tensor> others);

  /// True if a GEMM that moves 16 bytes at a time and writes bf16 can take these.
  static bool suits_tiles(const Epilogue& epilogue, int64_t outputs);
  static bool suits_tiles(const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out);

  DenseOperand expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const override;
  void dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                  const Tensor& out) const override;
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;

  /// The kernels behind `attention_backward` and `delta_rule`, for operands that suit them.
  virtual void tuned_attention_backward(Context& ctx, const AttentionBackward& operands) const;
  virtual void delta_scan(Context& ctx, const DeltaNetCall& call, const Tensor& convolved,
                          const ChunkRelations& relations) const;
};

namespace sm80 {

/// A GEMM of few bf16 rows with packed FP4 weights. For SwiGLU, gate and value are whole tiles.
void packed_gemm(Context& ctx, const Gemm& gemm);

/// The same with INT8 or E4M3 weights that have no block scales, and without SwiGLU.
void eight_bit_gemm(Context& ctx, const Gemm& gemm);

/// For operands that `suits_tiles` accepts.
void int8_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out);

void attention_backward(Context& ctx, const AttentionBackward& operands);

}  // namespace sm80
}  // namespace halfbyte::kernels
