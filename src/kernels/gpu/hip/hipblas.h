// hipBLAS, found at run time so that the library builds and loads without it.
#pragma once

#include "core/context.h"

namespace halfbyte::kernels::hipblas {

/// The major version that was found, or nothing.
std::string version();

/// sums = a b^T, in f32, or in i32 for i8 operands. Returns false if the library is missing, has no kernel for these
/// operands or has failed. A failure is announced, and the context does not call the library again.
bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums);

}  // namespace halfbyte::kernels::hipblas
