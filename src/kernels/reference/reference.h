#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace halfbyte::kernels {

/// Plain loops with sums in f64, to be read against the formulas. Every tuned kernel is tested against these.
class Reference : public Kernels {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  void linear(Context& ctx, const Product& product) const override;
  void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const override;
  void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const override;
  void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const override;
  void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const override;
  void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                  const Tensor& out) const override;
  void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const override;
  void append_to_cache(Context& ctx, const Heads& heads, const RowPlaces& places, const KvCache& cache) const override;
  void cached_attention(Context& ctx, const Tensor& q, const RowPlaces& places, const KvCache& cache, int64_t window,
                        const Tensor& out) const override;
  void attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                 const Tensor& out) const override;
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
