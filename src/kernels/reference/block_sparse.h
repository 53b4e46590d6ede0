#pragma once

#include "core/context.h"
#include "kernels/block_sparse.h"
#include "kernels/operands.h"

namespace halfbyte::kernels::reference {

/// Block-sparse attention of host operands whose transform has been applied, rounded as `mode` rounds them.
void block_sparse_attention(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, AttentionMode mode,
                            const Tensor& out);

}  // namespace halfbyte::kernels::reference
