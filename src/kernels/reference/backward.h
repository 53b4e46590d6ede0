#pragma once

#include "kernels/backward.h"

namespace halfbyte::kernels {

class ReferenceBackward : public BackwardKernels {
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

}  // namespace halfbyte::kernels
