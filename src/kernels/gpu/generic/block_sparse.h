// The routing of block-sparse attention, which every GPU shares.
#pragma once

#include "core/context.h"
#include "kernels/block_sparse.h"
#include "kernels/operands.h"

namespace halfbyte::kernels::generic {

/// Q_i, K_j and V_j, each f32 [its heads, blocks, head_dim]. All are absent for `SparseMethod::blocks`.
struct BlockMeans {
  Tensor q{}, k{}, v{};
};

BlockMeans allocate_block_means(Context& ctx, const Heads& heads, const BlockSparsity& sparsity);

struct BlockLists {
  Tensor bits;      ///< i32 [heads, query blocks, words]: one bit for each key block, in whole 64s
  Tensor coarse{};  ///< f32 [heads, query blocks, head_dim], which the gate multiplies; absent without one
};

/// Also writes the sparsity's `chosen_blocks` and `pair_count`.
BlockLists route_blocks(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, const BlockMeans& means);

}  // namespace halfbyte::kernels::generic
