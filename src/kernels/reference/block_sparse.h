#pragma once

#include <vector>

#include "core/context.h"
#include "kernels/block_sparse.h"
#include "kernels/operands.h"

namespace halfbyte::kernels::reference {

/// The rows of block `index`, of `rows` in all.
std::vector<int64_t> block_rows(const BlockSparsity& sparsity, int64_t index, int64_t rows);

/// Which key blocks query block `i` attends, from a head's f32 means. It also fills that row of `chosen_blocks`.
std::vector<uint8_t> list_blocks(const BlockSparsity& sparsity, int64_t head, int64_t i, const Tensor& q_means,
                                 const Tensor& k_means);

/// Block-sparse attention of host operands whose transform has been applied, rounded as `mode` rounds them.
void block_sparse_attention(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, AttentionMode mode,
                            const Tensor& out);

}  // namespace halfbyte::kernels::reference
