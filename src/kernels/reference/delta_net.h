#pragma once

#include "kernels/delta_net.h"

namespace halfbyte::kernels {

/// The recurrent form, one row after another.
class ReferenceDeltaNet : public DeltaNetKernels {
 public:
  void convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override;
  void apply_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override;

 protected:
  /// The row of qkv that stands `back` positions before `row`, from the history if need be. Null before position 0.
  static const void* earlier_row(const DeltaNetCall& call, int64_t row, int back);
  static void update_history(const DeltaNetCall& call);
  /// The matrix that `row`, the first of its run, meets. It is cleared at position 0.
  static float* open_matrix(const DeltaNetCall& call, int64_t row, int head);
};

}  // namespace halfbyte::kernels
