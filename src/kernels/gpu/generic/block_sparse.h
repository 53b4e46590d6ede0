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

/// An f32 matrix for each head, or for each `heads_per_matrix` heads.
struct Matrices {
  float* data;
  int rows, cols, stride, heads_per_matrix;

  HB_HD float* at(int head, int row) const { return data + (int64_t{head / heads_per_matrix} * rows + row) * stride; }
};

/// For each of `heads` heads: logits = scale a b^T if `writes_logits`, and otherwise out = logits b. The logits' rows
/// are padded to whole 64s, which may be written, and hold zeros when they are read.
struct MeansGemm {
  Matrices a, b, out;
  int first_head, heads;  ///< the logits' heads count from the first
  float scale;
  bool writes_logits;
};

void multiply_means(Context& ctx, const MeansGemm& gemm);

/// Also writes the sparsity's `chosen_blocks` and `pair_count`.
BlockLists route_blocks(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, const BlockMeans& means,
                        decltype(multiply_means)* multiply = multiply_means);

}  // namespace halfbyte::kernels::generic
