#pragma once

#include "kernels/gpu/sm80/sparse_attention.h"

namespace halfbyte::kernels::sm90 {

class SparseKernels final : public sm80::SparseKernels {
 public:
  void attend(Context& ctx, const SparseAttention& attention, const Tensor& out) const override;
  bool try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const override;
};

}  // namespace halfbyte::kernels::sm90
