#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

/// y = x W^T under x's recipe, summed in f32 or exactly, then the epilogue.  x: [rows, in]  w: [out, in]
///
/// W is taken as stored, so for a `rotation_group` the caller rotates x, unless x's recipe has (`shares_rotation`).
/// An x with several partitions must end where W does; it runs as one GEMM where the kernels can.
/// The result goes to `out` if that is given, and otherwise to a new tensor of x's dtype.
Tensor linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}, Tensor out = {});

/// `linear` of x's rows as they are, in one launch that computes them too, with the same bits. The caller has seen that
/// `plan_linear` gives `GemmKernel::strips`, and no kernel has just written w. Returns false, having done nothing, for
/// a source that the kernel lacks.
bool try_linear_from(Context& ctx, const SourceGemm& gemm);

/// How `linear` would run. Only sizes and formats are needed of the operands. A fused epilogue gives the same bits.
LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {});

}  // namespace halfbyte::ops
