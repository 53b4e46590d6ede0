// cuBLASLt, found at run time so that the library loads without it.
#pragma once

#include "core/context.h"

namespace halfbyte::kernels::cublas {

bool is_installed();

/// out[m, n] = scales[n] * sum over k of a[m, k] * b[n, k], summed in f32, or in i32 for i8 operands. `scales` may be
/// absent. Returns false, having done nothing, if the library has no kernel for these shapes; throws if it is missing.
bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& scales, const Tensor& out);

}  // namespace halfbyte::kernels::cublas
