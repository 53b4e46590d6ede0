// Block-sparse attention on `mma.sync`. A thread block takes one query block through its list. Keys load while values
// are summed, and values while keys are scored; several thread blocks share a multiprocessor and hide each other's
// waits.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/block_softmax.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kSlabs = 2;  ///< of 16 queries in a warp, which share each fragment of K and V
constexpr int kThreads = kSparseBlock / (16 * kSlabs) * kWarpSize;

template <class Format>
struct AttentionArgs {
  BlockSparseView view;
  BlockRecords<Format> records;
};

template <class Format>
struct SharedStorage {
  typename Format::KeyRecord key;
  typename Format::QueryRecord query;
};

template <int kBytes>
__device__ __forceinline__ void start_copy(void* shared, const void* global) {
  uint4* target = static_cast<uint4*>(shared) + threadIdx.x;
  const uint4* source = static_cast<const uint4*>(global) + threadIdx.x;
#pragma unroll
  for (int first = 0; first < kBytes / 16; first += kThreads) {
    if (first + kThreads <= kBytes / 16 || threadIdx.x < kBytes / 16 - first)
      copy_async(target + first, source + first, true);
  }
}

/// A query block's records: those of the means, then the listed blocks from its own on, whose logits tend to be
/// highest.
class RecordWalk {
 public:
  __device__ RecordWalk(const BlockSparseView& view, int head, int block, int records)
      : list_(view.list(head, block)),
        words_(view.words),
        blocks_(view.keys.blocks),
        means_(records - blocks_),
        word_(min(block, blocks_ - 1) / 32),
        words_left_(words_),
        bits_(list_[word_]) {}

  /// Negative after the last.
  __device__ __forceinline__ int next() {
    if (means_ > 0) return blocks_ + --means_;
    while (bits_ == 0) {
      if (--words_left_ <= 0) return -1;
      word_ = word_ + 1 == words_ ? 0 : word_ + 1;
      bits_ = list_[word_];
    }
    const int bit = __ffs(static_cast<int>(bits_)) - 1;
    bits_ &= bits_ - 1;
    return word_ * 32 + bit;
  }

 private:
  const uint32_t* list_;
  int words_, blocks_, means_, word_, words_left_;
  uint32_t bits_;
};

__device__ int first_query(int slab) { return (threadIdx.x / kWarpSize * kSlabs + slab) * 16; }

template <class Format>
__device__ __forceinline__ void score(SharedStorage<Format>& shared, BlockScores (&scores)[kSlabs]) {
  Sums<std::conditional_t<Format::kInt8Scores, int32_t, float>, kSparseBlock> raw[kSlabs];
#pragma unroll
  for (int i = 0; i < kSlabs * BlockScores::kSize; ++i)
    raw[i / BlockScores::kSize][i % BlockScores::kSize] = Format::kInt8Scores ? BlockSoftmax<Format>::kBias : 0;
#pragma unroll
  for (int step = 0; step < 4 * Format::kScoreTiles; ++step) {
    uint32_t queries[kSlabs][4], keys[4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      shared.query.q[step / 4].load_a(queries[slab], first_query(slab), step % 4 * 16);
#pragma unroll
    for (int run = 0; run < kSparseBlock / 16; ++run) {
      shared.key.k[step / 4].load_b(keys, run * 16, step % 4 * 16);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        auto& eight = raw[i / 2].eight(2 * run + i % 2);
        if constexpr (Format::kInt8Scores) {
          mma_int8(eight, queries[i / 2], keys[i % 2 * 2], keys[i % 2 * 2 + 1]);
        } else {
          mma_bf16(eight, queries[i / 2], keys[i % 2 * 2], keys[i % 2 * 2 + 1]);
        }
      }
    }
  }
  memcpy(scores, raw, sizeof raw);
}

/// In E4M3, where the sums leave the tensor core's short accumulator after each block.
template <class Format>
__device__ __forceinline__ void add_values(typename Format::KeyRecord& key, BlockSoftmax<Format> (&slabs)[kSlabs],
                                           const uint32_t (&weights)[kSlabs][2][4]) {
  const int lane = threadIdx.x % kWarpSize;
  constexpr int kEights = kQuantizedHeadDim / 8;
#pragma unroll
  for (int eight = 0; eight <= kEights; ++eight) {
    uint32_t values[4];
    load_matrices(values, eight < kEights ? key.v.at(eight * 8 + lane % 8, lane / 8) : &key.weights[lane / 8]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float part[4] = {};
      mma_e4m3(part, weights[slab][0], values[0], values[1]);
      mma_e4m3(part, weights[slab][1], values[2], values[3]);
      auto& sums = eight < kEights ? slabs[slab].sums.eight(eight) : slabs[slab].totals.eight(0);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
  }
}

/// In bf16, sixteen keys at a time, so that neighbouring MMAs do not wait for each other.
template <class Format>
__device__ __forceinline__ void add_values(typename Format::KeyRecord& key, BlockSoftmax<Format> (&slabs)[kSlabs],
                                           const uint32_t (&weights)[kSlabs][4][4]) {
  uint32_t values[4];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int run = 0; run < kQuantizedHeadDim / 16; ++run) {
      key.v[run / 4].load_b_transposed(values, 16 * step, run % 4 * 16);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i)
        mma_bf16(slabs[i / 2].sums.eight(2 * run + i % 2), weights[i / 2][step], values[i % 2 * 2],
                 values[i % 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    if (step % 2 == 0) load_matrices(values, &key.weights[2 * step + threadIdx.x % kWarpSize / 8]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      mma_bf16(slabs[slab].totals.eight(0), weights[slab][step], values[step % 2 * 2], values[step % 2 * 2 + 1]);
  }
}

template <class Format>
__global__ void __launch_bounds__(kThreads, 4) attend_listed(const __grid_constant__ AttentionArgs<Format> args) {
  auto& shared = shared_storage<SharedStorage<Format>>();
  await_earlier_kernels();
  const BlockSparseView& view = args.view;
  const int2 place = view.place_of(blockIdx.x, 1);
  const int head = place.x, block = place.y;
  const auto* keys = args.records.key(head / view.heads_per_key, 0);
  constexpr int kKeyBytes = sizeof(keys->k), kValueBytes = sizeof(keys->v) + sizeof(keys->weights);
  const auto start_keys = [&](int record) {
    if (record >= 0) start_copy<kKeyBytes>(shared.key.k, keys[record].k);
    if (record >= 0) start_copy<16>(&shared.key.scale, &keys[record].scale);
    commit_copies();
  };
  const auto await_block = [] {
    await_copies<0>();
    __syncthreads();
  };
  RecordWalk walk(view, head, block, args.records.key_records);
  int record = walk.next();
  start_copy<sizeof shared.query>(&shared.query, args.records.query(head, block));
  start_keys(record);
  await_block();
  BlockSoftmax<Format> slabs[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    slabs[slab].start(shared.query.scales + first_query(slab), view.score_scale);

  for (int done = 1; record >= 0; ++done) {
    start_copy<kValueBytes>(&shared.key.v, &keys[record].v);
    commit_copies();
    const int means = record - view.keys.blocks;
    record = walk.next();
    BlockScores scores[kSlabs];
    score(shared, scores);
    const float key_scale = shared.key.scale;
    await_block();
    start_keys(record);
    typename BlockSoftmax<Format>::Weights weights[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (means >= 0) hide_keys(scores[slab], reinterpret_cast<const uint2*>(view.list(head, block))[means]);
      slabs[slab].weigh(scores[slab], slabs[slab].lines(key_scale, means >= 0 ? kSparseBlockDoublings : 0),
                        weights[slab], [](int, float) {});
    }
    add_values(shared.key, slabs, weights);
    if (Format::kFp8Values && done % kBlocksPerWindow == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i)
        slabs[i / 2].move_offset(i % 2, slabs[i / 2].relaxed_offset(i % 2, slabs[i / 2].total(i % 2)));
    }
    await_block();
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int slot = first_query(slab) + threadIdx.x % kWarpSize / 4;
    store_block_rows(view, args.records, head, block,
                     {view.queries.row(block, slot), view.queries.row(block, slot + 8)}, slabs[slab].sums,
                     {inverse_or_zero(slabs[slab].total(0)), inverse_or_zero(slabs[slab].total(1))});
  }
}

}  // namespace

}  // namespace halfbyte::kernels::sm80

namespace halfbyte::kernels {

void Sm80::block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                  const Tensor& out) const {
  using namespace sm80;
  if (!can_quantize_heads(heads.q.dtype(), heads.head_dim))
    return Generic::block_sparse_attention(ctx, heads, options, out);
  const BlockOperands operands = prepare_blocks(ctx, heads, options);
  const BlockSparseView view(heads, options.sparsity, operands.lists, out);
  with_block_format(options.mode, [&]<class Format>(Format) {
    ctx.note_use(Format::kFp8Values    ? "sm80.block_sparse_attention_int8_fp8"
                 : Format::kInt8Scores ? "sm80.block_sparse_attention_int8"
                                       : "sm80.block_sparse_attention_exact");
    launch(ctx, attend_listed<Format>,
           {.blocks_x = int64_t{view.heads} * view.groups(1),
            .threads = kThreads,
            .shared_bytes = sizeof(SharedStorage<Format>)},
           {view, BlockRecords<Format>(operands)});
  });
}

}  // namespace halfbyte::kernels
