// Block-sparse attention: each block of 64 queries attends a list of blocks of 64 keys, chosen for each head.
//
// Below, Q_i, K_j and V_j are the f32 means of a block's rows after the norm and RoPE, n_j is the number of its rows,
// and c_ij = Q_i . K_j / sqrt(head_dim).
#pragma once

#include "core/tensor.h"

namespace halfbyte {

constexpr int kSparseBlock = 64;
/// GPUs route as many heads at a time as have this many bytes of c_ij, and at least one.
constexpr int64_t kRoutingLogitBytes = 128 << 20;

enum class SparseMethod : uint8_t {
  none,
  /// The blocks of `block_mask`. A query block with none gives zeros.
  blocks,
  /// Sol-Attn. With m and var the mean and variance of K_j over j, a block is listed if |i - j| <= 1 or
  /// c_ij > (Q_i . m + tau sqrt(sum_c Q_ic^2 var_c)) / sqrt(head_dim). Any other acts as n_j copies of K_j and V_j.
  sol,
  /// FastH3's VSA. The `top_k` blocks after the prefix with the highest c_ij are listed, ties going to the earlier.
  /// Each row then gains gate * sum_j softmax_j(c_ij) V_j, over all blocks.
  vsa,
};

/// Tensors are on the context's device. `sol` and `vsa` need as many queries as keys.
struct BlockSparsity {
  SparseMethod method = SparseMethod::none;
  int64_t prefix_blocks = 0;  ///< `sol` and `vsa`: these leading blocks attend all blocks, and all attend them
  float tau = 1;
  int64_t top_k = 0;
  Tensor gate{};  ///< `vsa`: shaped and typed as q. Without it nothing is added.
  /// i32 [blocks, 64]: each row once. A block has at least one row, and then -1 for padding. Absent: rows in order.
  Tensor row_map{};
  /// u8 [heads, query blocks, key blocks], nonzero where listed. With `sol` or `vsa` it replaces their choice.
  Tensor block_mask{};
  Tensor chosen_blocks{};  ///< optional result, like `block_mask`
  Tensor pair_count{};     ///< optional i64 [1], to which the number of listed pairs of blocks is added

  explicit operator bool() const { return method != SparseMethod::none; }
  int64_t blocks(int64_t rows) const { return row_map ? row_map.rows() : (rows + kSparseBlock - 1) / kSparseBlock; }
};

/// Sol-Attn adds 1e-6 under the root, in base-2 logits. This is the same in natural ones.
constexpr float kSolVarianceFloor = 4.80453e-7F;

}  // namespace halfbyte
