#pragma once

#include "kernels/backward.h"

namespace halfbyte::kernels {

/// The backward pass for every dtype and size, with no tensor cores.
class GenericBackward : public BackwardKernels {
 public:
  void transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const override;
  void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
  void gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const override;
  void norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                     const Tensor& out) const override;
  void swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const override;
  void transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                          const HeadTransform& transform, const Tensor& gradient) const override;
  void attend(Context& ctx, const Heads& heads, const Attended& result) const override;
  void attention_backward(Context& ctx, const Heads& heads, const Attended& attended, const Tensor& d_out,
                          const Heads& gradients) const override;
};

/// The operands of attention's backward pass, for the kernels of every tier.
struct AttentionBackward {
  /// `statistics` are padded to this many queries, with zeros.
  static constexpr int kQueryTile = 64;

  Heads heads;
  Tensor d_out;
  /// f32 [heads, query tiles, 2, `kQueryTile`]: each query's log-sum-exp in base 2, then its rowsum(d_out * out)
  Tensor statistics;
  Heads gradients;
};

namespace generic {
Tensor query_statistics(Context& ctx, const Attended& attended, const Tensor& d_out);
}

/// The tuned kernels take aligned bf16 heads of `kTunedHeadDim`.
constexpr int kTunedHeadDim = 128;

namespace sm80 {
void attend_keeping(Context& ctx, const Heads& heads, const Attended& result);
void attention_backward(Context& ctx, const AttentionBackward& operands);
}  // namespace sm80

namespace sm90 {
void attend_keeping(Context& ctx, const Heads& heads, const Attended& result);
void attention_backward(Context& ctx, const AttentionBackward& operands);
}  // namespace sm90

}  // namespace halfbyte::kernels
