#pragma once

#include "kernels/gpu/generic/sparse_attention.h"

namespace halfbyte::kernels::sm80 {

class SparseKernels : public generic::SparseKernels {
 public:
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  bool try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const override;
  void attend(Context& ctx, const SparseAttention& attention, const Tensor& out) const override;

 protected:
  /// True for aligned bf16 heads of 512 that turn their last 64 values, over bf16 or FP8 rows.
  static bool has_real_sizes(const SparseAttention& attention);
};

}  // namespace halfbyte::kernels::sm80
