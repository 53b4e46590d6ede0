#pragma once

#include "kernels/operands.h"
#include "kernels/tiers.h"

namespace halfbyte {

/// What attention's backward pass needs of its forward pass, beside q, k and v.
struct Attended {
  Tensor out{};       ///< shaped as q
  Tensor log_sums{};  ///< f32 [heads, rows]: log(sum(exp(logits))) of each query
};

namespace kernels {

/// The operations of a backward pass. `ops/backward.h` has checked the shapes, and documents each formula.
class BackwardKernels {
 public:
  static const BackwardKernels& on_cpu(Tier tier);
  static const BackwardKernels& on_gpu(Tier tier);
  virtual ~BackwardKernels() = default;

  /// out[k, n] = w[n, first_col + k] as stored, times `global_scales` if w has them. Sets out's own scales to 1.
  virtual void transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const = 0;
  virtual void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const = 0;

  virtual void gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const = 0;
  virtual void norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                             const Tensor& out) const = 0;
  virtual void swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const = 0;
  /// For q or for k, in place in `gradient`. `gain` may be absent.
  virtual void transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                                  const HeadTransform& transform, const Tensor& gradient) const = 0;

  virtual void attend(Context& ctx, const Heads& heads, const Attended& result) const = 0;
  virtual void attention_backward(Context& ctx, const Heads& heads, const Attended& attended, const Tensor& d_out,
                                  const Heads& gradients) const = 0;
};

}  // namespace kernels
}  // namespace halfbyte
