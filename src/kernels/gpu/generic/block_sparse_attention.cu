// Block-sparse attention in f32 for any head size: a warp takes one query through its list, a key at a time.
#include "kernels/gpu/block_sparse_view.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

using namespace generic;

constexpr int kThreads = 128;

struct MeanArgs {
  Rows x;
  BlockRows rows;
  float* means;
  int head_dim;
};

__global__ void __launch_bounds__(kThreads) average_blocks(const __grid_constant__ MeanArgs args) {
  await_earlier_kernels();
  const int block = blockIdx.x, head = blockIdx.y, length = args.rows.length(block);
  for (int d = threadIdx.x; d < args.head_dim; d += kThreads) {
    float sum = 0;
    for (int slot = 0; slot < length; ++slot) sum += args.x.load(args.rows.row(block, slot), head * args.head_dim + d);
    args.means[(int64_t{head} * args.rows.blocks + block) * args.head_dim + d] = sum / length;
  }
}

struct AttendArgs {
  BlockSparseView view;
  Rows q, k, v, k_means, v_means;
  int head_dim;
};

/// Lane l holds the channels l, l + 32 and so on.
template <int kChannels>
struct Query {
  int head_dim;
  float q[kChannels] = {}, sums[kChannels] = {};
  float largest = -INFINITY, total = 0;

  template <class Visit>
  __device__ __forceinline__ void for_channels(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (const int d = i * kWarpSize + threadIdx.x % kWarpSize; d < head_dim) visit(i, d);
    }
  }

  __device__ __forceinline__ void add(const Rows& keys, const Rows& values, int row, int64_t col, int copies) {
    float dot = 0;
    for_channels([&](int i, int d) { dot = fmaf(q[i], keys.load(row, col + d), dot); });
    const float logit = reduce_lanes<Sum>(dot), raised = fmaxf(largest, logit);
    const float earlier = exp2f(largest - raised), weight = copies * exp2f(logit - raised);
    largest = raised;
    total = fmaf(total, earlier, weight);
    for_channels([&](int i, int d) { sums[i] = fmaf(sums[i], earlier, weight * values.load(row, col + d)); });
  }
};

template <int kChannels>
__global__ void __launch_bounds__(kThreads) attend_listed(const __grid_constant__ AttendArgs args) {
  await_earlier_kernels();
  const BlockSparseView& view = args.view;
  const int index = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize, block = index / kSparseBlock;
  const int row = view.queries.row(block, index % kSparseBlock), head = blockIdx.y,
            key_head = head / view.heads_per_key;
  if (row < 0) return;
  const int first = head * args.head_dim;
  Query<kChannels> query{args.head_dim};
  query.for_channels([&](int i, int d) { query.q[i] = args.q.load(row, first + d) * view.score_scale; });
  for (int j = 0; j < view.keys.blocks; ++j) {
    const bool is_listed = (view.list(head, block)[j / 32] >> j % 32 & 1) != 0;
    const int length = is_listed || view.attends_means ? view.keys.length(j) : 0;
    for (int slot = 0; is_listed && slot < length; ++slot)
      query.add(args.k, args.v, view.keys.row(j, slot), key_head * args.head_dim, 1);
    if (!is_listed && view.attends_means)
      query.add(args.k_means, args.v_means, key_head, int64_t{j} * args.head_dim, length);
  }
  query.for_channels([&](int i, int d) {
    float value = query.total == 0 ? 0 : query.sums[i] / query.total;
    if (view.gate)
      value = fmaf(view.gate.load(row, first + d), view.coarse[view.index(head, block) * args.head_dim + d], value);
    view.out.store(row, first + d, value);
  });
}

}  // namespace

void Generic::block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                     const Tensor& out) const {
  const BlockSparsity& sparsity = options.sparsity;
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  ctx.note_use("generic.block_sparse_attention");
  const auto head_dim = static_cast<int>(heads.head_dim);
  const BlockMeans means = allocate_block_means(ctx, heads, sparsity);
  for (const auto& [x, result] : {std::pair{heads.q, means.q}, {heads.k, means.k}, {heads.v, means.v}}) {
    if (!result) continue;
    launch(ctx, average_blocks, {.blocks_x = result.dim(1), .blocks_y = result.rows(), .threads = kThreads},
           {x, {sparsity, x.rows()}, result.data<float>(), head_dim});
  }
  const BlockLists lists = route_blocks(ctx, heads, sparsity, means);
  const AttendArgs args{{heads, sparsity, lists, out}, heads.q, heads.k, heads.v, means.k, means.v, head_dim};
  launch(ctx, head_dim <= 4 * kWarpSize ? attend_listed<4> : attend_listed<16>,
         {.blocks_x = int64_t{args.view.queries.blocks} * kSparseBlock * kWarpSize / kThreads,
          .blocks_y = heads.query_heads(),
          .threads = kThreads},
         args);
}

}  // namespace halfbyte::kernels
