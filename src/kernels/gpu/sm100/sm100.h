#pragma once

#include "kernels/block_scaled.h"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {

/// Blackwell, from sm_100 to sm_121: NVFP4 inputs meet NVFP4 weights on the FP4 tensor cores, through cuBLASLt.
/// A few rows are bound by reading the weight, and stay with the kernel that reads it as it is packed.
class Sm100 : public Sm80 {
 public:
  LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w,
                         const Epilogue& epilogue) const override;
  void linear(Context& ctx, const Gemm& gemm) const override;

 private:
  /// A piece whose sums fit the scratch buffer. `weights` is its weight, arranged.
  void multiply_piece(Context& ctx, const Gemm& piece, const BlockScaled& weights) const;
};

}  // namespace halfbyte::kernels
