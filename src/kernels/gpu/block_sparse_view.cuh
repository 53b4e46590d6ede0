#pragma once

#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/generic/block_sparse.h"

namespace halfbyte::kernels {

/// How rows are cut into blocks.
struct BlockRows {
  const int32_t* row_map;
  int rows, blocks;

  BlockRows(const BlockSparsity& sparsity, int64_t rows)
      : row_map(sparsity.row_map.data<int32_t>()),
        rows(static_cast<int>(rows)),
        blocks(static_cast<int>(sparsity.blocks(rows))) {}

  /// Negative for padding, and past the last block.
  __device__ __forceinline__ int row(int block, int slot) const {
    const int index = block * kSparseBlock + slot;
    if (row_map == nullptr) return index < rows ? index : -1;
    return block < blocks ? row_map[index] : -1;
  }

  __device__ __forceinline__ int length(int block) const {
    int count = row(block, kSparseBlock - 1) >= 0 ? kSparseBlock : 0;
    for (int step = kSparseBlock / 2; step > 0 && count < kSparseBlock; step /= 2)
      count += row(block, count + step - 1) >= 0 ? step : 0;
    return count;
  }
};

/// What every block-sparse attention kernel reads beside q, k and v.
struct BlockSparseView {
  BlockRows queries, keys;
  Rows out, gate;
  const uint32_t* bits;
  const float* coarse;
  int words, heads, heads_per_key, prefix_blocks;
  bool attends_means;  ///< of the blocks that are not listed
  float score_scale;

  BlockSparseView(const Heads& heads, const BlockSparsity& sparsity, const generic::BlockLists& lists,
                  const Tensor& out)
      : queries(sparsity, heads.q.rows()),
        keys(sparsity, heads.k.rows()),
        out(out),
        gate(sparsity.gate),
        bits(lists.bits.data<uint32_t>()),
        coarse(lists.coarse.data<float>()),
        words(static_cast<int>(lists.bits.dim(2))),
        heads(static_cast<int>(heads.query_heads())),
        heads_per_key(static_cast<int>(heads.query_heads() / heads.key_heads())),
        prefix_blocks(static_cast<int>(std::min<int64_t>(sparsity.prefix_blocks, queries.blocks))),
        attends_means(sparsity.method == SparseMethod::sol),
        score_scale(log2_score_scale(heads.head_dim)) {}

  __device__ __forceinline__ int64_t index(int head, int block) const { return int64_t{head} * queries.blocks + block; }
  __device__ __forceinline__ const uint32_t* list(int head, int block) const {
    return bits + index(head, block) * words;
  }

  /// The head (x) and group (y) of task `task`, where a group is `size` query blocks. The prefix's long lists come
  /// first, so that they do not finish alone. The rest go head by head, so that few heads' keys need to stay in L2.
  __device__ __forceinline__ int2 place_of(int task, int size) const {
    const int long_groups = (prefix_blocks + size - 1) / size, short_groups = groups(size) - long_groups;
    if (task < heads * long_groups) return make_int2(task / long_groups, task % long_groups);
    task -= heads * long_groups;
    return make_int2(task / short_groups, long_groups + task % short_groups);
  }
  __host__ __device__ int groups(int size) const { return (queries.blocks + size - 1) / size; }
};

}  // namespace halfbyte::kernels
