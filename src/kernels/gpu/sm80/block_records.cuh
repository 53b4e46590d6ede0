// A block's operands as one run of bytes, already in the order and swizzle that shared memory needs, so that loading a
// block is a single copy. Padding needs no mask: it repeats the block's first key, with a weight and a value of zero.
#pragma once

#include "kernels/gpu/block_sparse_view.cuh"
#include "kernels/gpu/sm80/block_sparse.h"
#include "kernels/gpu/sm80/shared_tile.cuh"

namespace halfbyte::kernels::sm80 {

/// 128 bytes of each row of a block.
using BlockTile = SharedTile<kSparseBlock, 64>;

/// [channel][`key_slot`] in E4M3, with the 64-byte swizzle.
struct TransposedValues {
  uint4 pieces[kQuantizedHeadDim][kSparseBlock / 16];

  __device__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row / 2 % 4]; }
};

/// The channel of V that column `col` of the sums holds. In this order a thread gets runs of eight channels.
__device__ constexpr int value_channel(int col) { return col / 32 * 32 + col % 8 / 2 * 8 + col % 32 / 8 * 2 + col % 2; }

template <AttentionMode kMode>
struct BlockFormat {
  static constexpr bool kInt8Scores = kMode != AttentionMode::exact;
  static constexpr bool kFp8Values = kMode == AttentionMode::int8_fp8;
  static constexpr int kScoreTiles = kInt8Scores ? 1 : 2;

  struct QueryRecord {
    BlockTile q[kScoreTiles];
    float scales[kSparseBlock];
  };

  struct KeyRecord {
    BlockTile k[kScoreTiles];
    std::conditional_t<kFp8Values, TransposedValues, BlockTile[2]> v;  ///< times the weights
    uint4 weights[8];  ///< one more channel of V, which gives the totals
    float scale;
    float unused[31];
  };
};

/// Sol's block means are keys too. They follow a head's blocks, 64 to a record.
inline int mean_records(const BlockSparsity& sparsity, int64_t key_blocks) {
  return sparsity.method == SparseMethod::sol ? static_cast<int>(ceil_div(key_blocks, kSparseBlock)) : 0;
}

/// Calls `run` with the mode's `BlockFormat`.
template <class Run>
void with_block_format(AttentionMode mode, const Run& run) {
  if (mode == AttentionMode::exact) return run(BlockFormat<AttentionMode::exact>{});
  if (mode == AttentionMode::int8) return run(BlockFormat<AttentionMode::int8>{});
  run(BlockFormat<AttentionMode::int8_fp8>{});
}

template <class Format>
struct BlockRecords {
  typename Format::QueryRecord* queries;
  typename Format::KeyRecord* keys;
  const float *v_means, *v_scales;
  int query_records, key_records;  ///< of a head

  explicit BlockRecords(const BlockOperands& operands)
      : queries(operands.queries.data<typename Format::QueryRecord>()),
        keys(operands.keys.data<typename Format::KeyRecord>()),
        v_means(operands.v_range.means.data<float>()),
        v_scales(operands.v_range.scales.data<float>()),
        query_records(static_cast<int>(operands.queries.dim(1))),
        key_records(static_cast<int>(operands.keys.dim(1))) {}

  __device__ auto* query(int head, int block) const { return queries + (head * query_records + block); }
  __device__ auto* key(int key_head, int record) const { return keys + (key_head * key_records + record); }
};

}  // namespace halfbyte::kernels::sm80
