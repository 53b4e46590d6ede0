// cuBLASLt's block-scaled FP4 GEMM as its manual defines it, for GPUs that lack it.
#pragma once

#include "kernels/backend.h"
#include "kernels/block_scaled.h"

namespace halfbyte::test {

/// alpha x w^T as a host f32 tensor, padding included. Fails the test if an operand breaks a rule of the manual.
Tensor documented_product(Context& ctx, const kernels::BlockScaled& x, const kernels::BlockScaled& w);

/// Gives a GPU context Blackwell's kernels. `change` sees each documented product before it is handed back.
void pose_as_blackwell(Context& ctx, const std::function<void(const Tensor& sums)>& change = {});

}  // namespace halfbyte::test
