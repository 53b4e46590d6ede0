// Attention for one query at a time, in f32, for any head size. Decoding is bound by latency, so a row's keys are
// split over blocks, and a second kernel joins the parts in a fixed order.
#include <bit>

#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kDecodeSplits = 16;
constexpr int kMostDecodeRows = 64;
constexpr int kLargestHead = 512;

struct AttendArgs {
  AttentionView view;
  int lanes_per_key;  ///< a power of two: a head's chunks, rounded up
  int splits;
  float* parts;        ///< [rows, heads, splits, head_dim + 2]: weighted values, the largest logit, the sum of weights
  const float* sinks;  ///< [heads], or null

  /// What a head's sink adds to the sum of weights that are relative to the base-2 logit `largest`.
  __device__ float sink_weight(int head, float largest) const {
    return sinks != nullptr ? exp2f(sinks[head] * std::numbers::log2e_v<float> - largest) : 0;
  }
};

__device__ __forceinline__ Chunk load_channels(const AttentionView& view, const Rows& rows, int64_t row, int64_t first,
                                               int channel) {
  if (channel >= view.head_dim) return {};
  if (view.is_aligned) return rows.load_chunk(row, first + channel);
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] = channel + i < view.head_dim ? rows.load(row, first + channel + i) : 0;
  return chunk;
}

struct Softmax {
  float largest = -INFINITY;
  float total = 0;
  Chunk sums{};

  __device__ void add(float logit, const Chunk& value) {
    const float raised = fmaxf(largest, logit);
    const float earlier = exp2f(largest - raised);
    const float weight = exp2f(logit - raised);
    largest = raised;
    total = fmaf(total, earlier, weight);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[i] = fmaf(sums[i], earlier, weight * value[i]);
  }
};

// A team of lanes holds a head. The teams take the keys of the block's share in turn, two at a time.
__device__ Softmax attend_to_share(const AttendArgs& args, int row, int head, int team, int teams, int channel) {
  const AttentionView& view = args.view;
  const int first = view.first_key(row);
  const int share = (view.end_key(row) - first + args.splits - 1) / args.splits;
  const int begin = first + blockIdx.z * share;
  const int end = min(view.end_key(row), begin + share);
  const Rows keys = view.keys_of(row, head);
  const Rows values = view.values_of(row, head);
  const Chunk q = load_channels(view, view.q, row, head * view.head_dim, channel);
  Softmax softmax;
  for (int round = begin; round < end; round += 2 * teams) {
    Chunk k[2], v[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int key = min(round + j * teams + team, end - 1);
      k[j] = load_channels(view, keys, key, 0, channel);
      v[j] = load_channels(view, values, key, 0, channel);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) dot = fmaf(q[i], k[j][i], dot);
      dot = reduce_lanes<Sum>(dot, args.lanes_per_key);
      if (round + j * teams + team < end) softmax.add(dot * view.score_scale, v[j]);
    }
  }
  return softmax;
}

__global__ void __launch_bounds__(kThreads) attend(const __grid_constant__ AttendArgs args) {
  __shared__ float team_sums[kChunk][kThreads + 1];
  await_earlier_kernels();
  const AttentionView& view = args.view;
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int lanes = args.lanes_per_key;
  const int channel = threadIdx.x % lanes * kChunk;
  const Softmax own = attend_to_share(args, row, head, threadIdx.x / lanes, kThreads / lanes, channel);

  const float largest = reduce_block<Max>(own.largest);
  const float weight = own.total == 0 ? 0 : exp2f(own.largest - largest);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) team_sums[i][threadIdx.x] = own.sums[i] * weight;
  const float total = reduce_block<Sum>(channel == 0 ? own.total * weight : 0);
  float* part = args.parts + ((int64_t{row} * view.heads + head) * args.splits + blockIdx.z) * (view.head_dim + 2);
  for (int d = threadIdx.x; d < view.head_dim; d += kThreads) {
    float sum = 0;
    for (int thread = d / kChunk; thread < kThreads; thread += lanes) sum += team_sums[d % kChunk][thread];
    if (args.splits == 1) {
      view.out.store(row, head * view.head_dim + d, sum / (total + args.sink_weight(head, largest)));
    } else {
      part[d] = sum;
    }
  }
  if (threadIdx.x == 0) view.keep_log_sum(row, head, largest, total);
  if (args.splits > 1 && threadIdx.x == 0) part[view.head_dim] = largest, part[view.head_dim + 1] = total;
}

__global__ void __launch_bounds__(kThreads) join_splits(const __grid_constant__ AttendArgs args) {
  await_earlier_kernels();
  const int head_dim = args.view.head_dim;
  const int stride = head_dim + 2;
  const float* parts = args.parts + (int64_t{blockIdx.x} * args.view.heads + blockIdx.y) * kDecodeSplits * stride;
  for (int d = threadIdx.x; d < head_dim; d += kThreads) {
    float largest = -INFINITY;
#pragma unroll
    for (int s = 0; s < kDecodeSplits; ++s) largest = fmaxf(largest, parts[s * stride + head_dim]);
    float sum = 0;
    float total = 0;
#pragma unroll
    for (int s = 0; s < kDecodeSplits; ++s) {
      const float weight = exp2f(parts[s * stride + head_dim] - largest);
      sum = fmaf(weight, parts[s * stride + d], sum);
      total = fmaf(weight, parts[s * stride + head_dim + 1], total);
    }
    args.view.out.store(blockIdx.x, blockIdx.y * head_dim + d, sum / (total + args.sink_weight(blockIdx.y, largest)));
  }
}

void run(Context& ctx, const AttentionView& view, int splits, const Tensor& sinks = {}) {
  static_assert(kLargestHead / kChunk <= kWarpSize, "a head must fit one warp");
  ctx.note_use("generic.attention");
  const Tensor parts =
      splits > 1 ? ctx.empty({view.rows, view.heads, splits, view.head_dim + 2}, DType::f32) : Tensor();
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(view.head_dim, kChunk))));
  const AttendArgs args{view, lanes, splits, parts.data<float>(), sinks.data<float>()};
  launch(ctx, attend, {.blocks_x = view.rows, .blocks_y = view.heads, .blocks_z = splits, .threads = kThreads}, args);
  if (splits > 1) launch(ctx, join_splits, {.blocks_x = view.rows, .blocks_y = view.heads, .threads = kThreads}, args);
}

}  // namespace

void Generic::cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                               int64_t window, const Tensor& sinks, const Tensor& out) const {
  run(ctx, {q, places, cache, window, out}, q.rows() <= kMostDecodeRows ? kDecodeSplits : 1, sinks);
}

void Generic::attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const {
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  run(ctx, {heads, out, options.log_sums}, 1);
}

}  // namespace halfbyte::kernels
