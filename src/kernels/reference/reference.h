#pragma once

#include <vector>

#include "kernels/backend.h"

namespace halfbyte::kernels {

/// Plain loops with sums in f64, to be read against the formulas. Every tuned kernel is tested against these.
class Reference : public Backend {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w,
                         const Epilogue& epilogue) const override;
  void linear(Context& ctx, const Gemm& gemm) const override;
  void repack(Context& ctx, const Repacking& work) const override;
  void arrange(Context& ctx, const Arrangement& work) const override;
  void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const override;
  void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const override;
  void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const override;
  void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const override;
  void layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                  const Tensor& out) const override;
  void gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const override;
  void l1_distances(Context& ctx, const Tensor& x, const Tensor& y, const Tensor& out) const override;
  void choose_tokens(Context& ctx, const TokenChoice& choice) const override;
  void score_rows(Context& ctx, const ScoredRows& scoring, const Tensor& scores) const override;
  void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                  const Tensor& out) const override;
  void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const override;
  void append_to_cache(Context& ctx, const Heads& heads, const TokenPositions& places,
                       const KvCache& cache) const override;
  void cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window, const Tensor& sinks, const Tensor& out) const override;
  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override;
  void block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                              const Tensor& out) const override;
  void update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const override;
  void turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn, const Tensor& out) const override;
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  void topk_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const override;
  void indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const override;
  void delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override;
  void delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override;
  void route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids,
             const Routing& out) const override;
  void group_by_expert(Context& ctx, const Tensor& chosen, int64_t experts, const ExpertGroups& out) const override;
  void expert_gemm(Context& ctx, const ExpertGemm& gemm) const override;
  void expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const override;
  void combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                       const Tensor& shared_gate, const Tensor& out) const override;
  void hyper_collapse(Context& ctx, const Tensor& streams, const HyperConnection& connection, const Tensor& out,
                      const Tensor& mixing) const override;
  void hyper_spread(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing,
                    const Tensor& out) const override;
  void convert(Context& ctx, const Tensor& x, const Tensor& out) const override;
  bool offers_f16(Context& ctx) const override { return ctx.options().kernels == KernelSet::reference; }
  void convolve_f16(Context& ctx, const Convolution& work) const override;
  void unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) const override;
  void group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm,
                       const Tensor& out) const override;
  void snake(Context& ctx, const Tensor& x, const Snake& snake, const Tensor& filter, int64_t length,
             const Tensor& out) const override;
  void halve_rate(Context& ctx, const Tensor& x, const Tensor& filter, int64_t length,
                  const Tensor& out) const override;
  void update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                       const Tensor& out) const override;
  void stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame,
              const Tensor& out) const override;
  void finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                     const Tensor& out, const Tensor& faults) const override;
  void transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const override;
  void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
  void gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const override;
  void norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                     const Tensor& out) const override;
  void swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const override;
  void transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                          const HeadTransform& transform, const Tensor& gradient) const override;
  void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                          const Heads& gradients) const override;
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
  void gather(Context& ctx, const Gather& gather, const Tensor& out) const override;
  void row_norms(Context& ctx, const Tensor& x, const Tensor& out) const override;
  void round_panel(Context& ctx, const Panel& panel) const override;

 protected:
  /// `AttentionOptions::log_sums`, for heads that are transformed already.
  virtual void log_sum_exp(Context& ctx, const Heads& heads, const Tensor& log_sums) const;

  /// The row of qkv that stands `back` positions before `row`, from the history if need be. Null before position 0.
  static const void* earlier_row(const DeltaNetCall& call, int64_t row, int back);
  static void update_history(const DeltaNetCall& call);
  /// The matrix that `row`, the first of its run, meets. It is cleared at position 0.
  static float* open_matrix(const DeltaNetCall& call, int64_t row, int head);
};

namespace reference {

/// One row of a linear layer's operand as its recipe rounds it, `padded_cols` long: values * scale.
struct ScaledRow {
  std::vector<float> values;
  float scale = 1;
};

/// Both take host tensors.
ScaledRow input_row(const Prepared& x, int64_t row);
ScaledRow weight_row(const QuantMatrix& w, int64_t row, Recipe recipe);

/// Unmasked attention of host operands as an 8-bit `mode` rounds them; see `kernels/attention_recipe.h`. Gives f32.
Tensor quantized_attention(const Heads& heads, AttentionMode mode, ThreadPool& threads);

}  // namespace reference
}  // namespace halfbyte::kernels
