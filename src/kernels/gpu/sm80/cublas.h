// cuBLASLt, found at run time so that the library loads without it.
#pragma once

#include <string>

#include "core/context.h"
#include "kernels/block_scaled.h"

namespace halfbyte::kernels::cublas {

bool is_installed();
/// Such as "13.1.0"; empty if it is not installed.
std::string version();

/// out = a b^T, summed in f32, or in i32 for i8 operands. Returns false if the library has no kernel for these shapes,
/// or fails, which is announced. Throws if it is missing.
bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& out);

/// sums = alpha x w^T on FP4 tensor cores. Throws, having written nothing, if the library fails or has no kernel.
void multiply_block_scaled(Context& ctx, const BlockScaled& x, const BlockScaled& w, const Tensor& sums);

}  // namespace halfbyte::kernels::cublas
