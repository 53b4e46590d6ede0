#pragma once

#include "kernels/gpu/generic/sparse_attention.h"

namespace halfbyte::kernels::sm80 {

class SparseKernels : public generic::SparseKernels {
 public:
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  bool try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const override;
};

}  // namespace halfbyte::kernels::sm80
