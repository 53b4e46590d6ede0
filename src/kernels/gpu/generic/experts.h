#pragma once

#include "kernels/experts.h"

namespace halfbyte::kernels {

class GenericExperts : public ExpertKernels {
 public:
  void route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids,
             const Routing& out) const override;
  void group(Context& ctx, const Tensor& chosen, int64_t experts, const ExpertGroups& out) const override;
  void multiply(Context& ctx, const ExpertProduct& product) const override;
  void activate(Context& ctx, const Tensor& x, float limit, const Tensor& out) const override;
  void combine(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
               const Tensor& out) const override;
};

}  // namespace halfbyte::kernels
