#pragma once

#include "kernels/backend.h"

namespace halfbyte::kernels {

/// An operand of a dense GEMM: values[i, k] * scales[i], with `scales` absent for 1.
struct DenseOperand {
  Tensor values;
  Tensor scales;
};

/// The operands of attention's backward pass, for the kernels of every backend.
struct AttentionBackward {
  /// `statistics` are padded to this many queries, with zeros.
  static constexpr int kQueryTile = 64;

  Heads heads;
  Tensor d_out;
  /// f32 [heads, query tiles, 2, `kQueryTile`]: each query's log-sum-exp in base 2, then its rowsum(d_out * out)
  Tensor statistics;
  Heads gradients;
};

/// GPU kernels for every dtype and size, with no tensor cores and no library.
class Generic : public Backend {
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
  bool try_transform_and_append(Context& ctx, const Heads& heads, const HeadTransform& transform,
                                const TokenPositions& places, const KvCache& cache) const override;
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
  /// The narrowest of f32, bf16 and i8 that holds both operands of x's recipe.
  static DType operand_dtype(const Prepared& x);

  /// Weight rows that fit the scratch buffer. SwiGLU can be an epilogue only if all do.
  static int64_t outputs_per_expansion(const Prepared& x, DType operand);

  /// The plan of `linear_expanded`.
  static LinearPlan plan_expanded(const Prepared& x, const QuantMatrix& w, DType operand);

  /// Expands the weight into bounded scratch as `operand`, widens x likewise, and hands them to `dense_gemm`.
  void linear_expanded(Context& ctx, const Gemm& gemm, DType operand) const;

  /// The weight as `recipe` rounds it, as a dense matrix of `operand`. A weight that is stored so is not copied.
  virtual DenseOperand expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const;

  /// out = epilogue(x w^T). This version goes through `multiply` and a buffer of sums.
  virtual void dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                          const Tensor& out) const;
};

namespace generic {

/// `Generic::prepare` for a source with one operand and a form without rotations.
void produce_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// The same for a source with two operands. Returns false, having done nothing, for a form that takes two steps.
bool try_gated_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// out: f32 or bf16 [partitions * rows, cols]
void apply_givens(Context& ctx, const Tensor& x, const Rotations& rotations, const Tensor& out);

/// x, copied unless it has that order already.
Prepared in_order(Context& ctx, Prepared x, bool interleaved);

/// The int8-hadamard case of `Generic::expand`.
DenseOperand expand_rotated(Context& ctx, const QuantMatrix& w);

/// Rows `begin` to `end` of x with their block scales multiplied in, as `operand`. Values of that type are not copied.
DenseOperand widen(Context& ctx, const Prepared& x, int64_t begin, int64_t end, DType operand);

/// A GEMM of a few rows that reads any format directly. Returns false, having done nothing, for other operands.
bool try_gemv(Context& ctx, const Gemm& gemm);

/// Applies the scales and the epilogue to finished sums. `lora_sums` is absent without a LoRA.
void finish(Context& ctx, const Tensor& sums, const Tensor& lora_sums, const Tensor& x_scales, const Tensor& w_scales,
            const Epilogue& epilogue, const Tensor& out);

/// `AttentionBackward::statistics`.
Tensor query_statistics(Context& ctx, const AttentionOutput& attended, const Tensor& d_out);

}  // namespace generic

}  // namespace halfbyte::kernels
