#pragma once

#include "kernels/delta_net.h"

namespace halfbyte::kernels {

/// The recurrent form in f32, for any sizes.
class GenericDeltaNet : public DeltaNetKernels {
 public:
  void convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override;
  void apply_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override;
};

}  // namespace halfbyte::kernels
