#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

/// Exact `attention` within each run of `sequence_rows` rows. q and k are spoiled unless the transform is the identity.
Tensor batched_attention(Context& ctx, const Heads& heads, const HeadTransform& transform, int64_t sequence_rows);

}  // namespace halfbyte::ops
