// Cached bf16 attention for rows that share no keys. Bound by reading the cache, so the query heads of one key head are
// the 16 rows of an MMA and read it once. A row's keys are split over blocks by its own length alone, so it gets the
// same bits in any batch. A second kernel joins the parts in order.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/attention.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = kWarps * 16;
constexpr int kMostHeads = 16;
constexpr int kSplits = 32;  // with Qwen3.5-27B's four key heads, one block for each SM of an H100
constexpr int kMostPrefetchedKeys = 2 * kKeys;

struct DecodeArgs {
  AttentionView view;
  float* sums;      ///< [rows, heads, kSplits, head_dim]
  float2* weights;  ///< [rows, heads, kSplits]: the largest logit and the sum of weights

  __device__ int64_t part(int row, int head, int split) const {
    return (int64_t{row} * view.heads + head) * kSplits + split;
  }
};

__device__ __forceinline__ int share_of(int keys) {
  return max(kKeys, (keys + kSplits * 16 - 1) / (kSplits * 16) * 16);
}

template <int kHeadDim>
struct SharedStorage {
  SharedTile<kKeys, kHeadDim> k, v;
  SharedTile<kMostHeads, kHeadDim> q;
  float4 scores[kKeys / 8][kWarpSize];  ///< as the threads of any warp hold them
};

template <int kHeadDim>
__device__ void prefetch_share(const AttentionView& view) {
  constexpr int kLineBytes = 128;
  const int end = guess_before_awaiting(view.positions + blockIdx.z) + 1;
  const int first = view.window > 0 ? max(0, end - view.window) : 0;
  const int share = share_of(end - first);
  const int begin = first + blockIdx.x * share;
  const int bytes = min(min(share, kMostPrefetchedKeys), end - begin) * kHeadDim * 2;
  const int head = blockIdx.y * view.heads_per_key;
  const char* keys = view.keys_of(blockIdx.z, head).at<char>(begin, 0);
  const char* values = view.values_of(blockIdx.z, head).at<char>(begin, 0);
  for (int offset = threadIdx.x * kLineBytes; offset < bytes; offset += kThreads * kLineBytes) {
    prefetch_to_l2(keys + offset);
    prefetch_to_l2(values + offset);
  }
}

/// Each warp scores 16 of a tile's keys, and sums a quarter of the channels over all of them.
template <int kHeadDim>
struct WarpDecode {
  static constexpr int kChannels = kHeadDim / kWarps;

  float sums[1][kChannels / 8][4] = {};
  float largest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;

  __device__ void score(SharedStorage<kHeadDim>& shared, int keys_left, float scale) const {
    float scores[2][4] = {};
#pragma unroll
    for (int col = 0; col < kHeadDim; col += 16) {
      uint32_t q[4], k[4];
      shared.q.load_a(q, 0, col);
      shared.k.load_b(k, warp * 16, col);
      mma_pair(scores, 0, q, k);
    }
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const int key = warp * 16 + eight * 8 + lane % 4 * 2;
      const auto logit = [&](int i) { return key + i % 2 < keys_left ? scores[eight][i] * scale : -INFINITY; };
      shared.scores[warp * 2 + eight][lane] = {logit(0), logit(1), logit(2), logit(3)};
    }
  }

  __device__ void add_values(SharedStorage<kHeadDim>& shared) {
    float weights[1][kKeys / 8][4];
#pragma unroll
    for (int eight = 0; eight < kKeys / 8; ++eight) {
      const float4 four = shared.scores[eight][lane];
      float* own = weights[0][eight];
      own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
    }
    advance_softmax(weights, sums, 1, largest, totals);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t p[4], v[4];
      pack_a(p, weights[0], key / 8);
#pragma unroll
      for (int col = 0; col < kChannels; col += 16) {
        shared.v.load_b_transposed(v, key, warp * kChannels + col);
        mma_pair(sums[0], col / 8, p, v);
      }
    }
  }

  __device__ void store(const DecodeArgs& args, int row, int first_head) const {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float total = reduce_lanes<Sum>(totals[line], 4);
      const int head = line * 8 + lane / 4;
      if (head >= args.view.heads_per_key) continue;
      const int64_t part = args.part(row, first_head + head, blockIdx.x);
      if (warp == 0 && lane % 4 == 0) args.weights[part] = {largest[line], total};
      float* target = args.sums + part * kHeadDim + warp * kChannels + lane % 4 * 2;
#pragma unroll
      for (int eight = 0; eight < kChannels / 8; ++eight)
        *reinterpret_cast<float2*>(target + eight * 8) = {sums[0][eight][line * 2], sums[0][eight][line * 2 + 1]};
    }
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 3) attend_to_split(const __grid_constant__ DecodeArgs args) {
  auto& shared = shared_storage<SharedStorage<kHeadDim>>();
  const AttentionView& view = args.view;
  prefetch_share<kHeadDim>(view);
  await_earlier_kernels();
  const int row = blockIdx.z, first_head = blockIdx.y * view.heads_per_key;
  const Rows keys = view.keys_of(row, first_head), values = view.values_of(row, first_head);
  const int share = share_of(view.end_key(row) - view.first_key(row));
  const int begin = view.first_key(row) + blockIdx.x * share, end = min(view.end_key(row), begin + share);
  if (begin >= end) return;

  Rows queries = view.q;  // a row for each head
  queries.data += row * view.q.stride_bytes;
  queries.stride_bytes = kHeadDim * 2;
  shared.q.start_copy(queries, first_head, first_head + view.heads_per_key, 0);
  shared.k.start_copy(keys, begin, end, 0);
  WarpDecode<kHeadDim> warp;
  for (int key = begin; key < end; key += kKeys) {
    shared.v.start_copy(values, key, end, 0);
    await_copies<1>();
    __syncthreads();
    warp.score(shared, end - key, view.score_scale);
    __syncthreads();
    if (key + kKeys < end) {
      shared.k.start_copy(keys, key + kKeys, end, 0);
    } else {
      commit_copies();
    }
    await_copies<1>();
    __syncthreads();
    warp.add_values(shared);
    __syncthreads();
  }
  warp.store(args, row, first_head);
}

// A thread takes one channel, and lane s of each warp also the weight of split s.
__global__ void join_parts(const __grid_constant__ DecodeArgs args) {
  static_assert(kSplits == kWarpSize);
  await_earlier_kernels();
  const AttentionView& view = args.view;
  const int row = blockIdx.y, head = blockIdx.x, lane = threadIdx.x % kWarpSize;
  const int keys = view.end_key(row) - view.first_key(row);
  const int share = share_of(keys);
  const int64_t first = args.part(row, head, 0);
  float sums[kSplits];
#pragma unroll
  for (int split = 0; split < kSplits; ++split)
    sums[split] = split * share < keys ? args.sums[(first + split) * view.head_dim + threadIdx.x] : 0;
  const float2 own = lane * share < keys ? args.weights[first + lane] : float2{-INFINITY, 0};
  const float weight = fast_exp2(own.x - reduce_lanes<Max>(own.x));
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kSplits; ++split) sum = fmaf(shuffle_from(weight, split), sums[split], sum);
  view.out.store(row, head * view.head_dim + threadIdx.x, sum / reduce_lanes<Sum>(weight * own.y));
}

template <int kHeadDim>
void launch_splits(Context& ctx, const DecodeArgs& args) {
  launch(ctx, attend_to_split<kHeadDim>,
         {.blocks_x = kSplits,
          .blocks_y = args.view.heads / args.view.heads_per_key,
          .blocks_z = args.view.rows,
          .threads = kThreads,
          .shared_bytes = sizeof(SharedStorage<kHeadDim>)},
         args);
}

}  // namespace

bool try_decode_attention(Context& ctx, const AttentionView& view) {
  constexpr int kMostRows = 512;  // bounds the parts' memory
  if (!has_tiled_heads(view) || view.heads_per_key > kMostHeads || view.rows > kMostRows) return false;
  ctx.note_use("sm80.decode_attention");
  const Tensor sums = ctx.empty({view.rows, view.heads, kSplits, view.head_dim}, DType::f32);
  const Tensor weights = ctx.empty({view.rows, view.heads, kSplits, 2}, DType::f32);
  const DecodeArgs args{view, sums.data<float>(), weights.data<float2>()};
  (view.head_dim == 64 ? launch_splits<64> : view.head_dim == 128 ? launch_splits<128> : launch_splits<256>)(ctx, args);
  launch(ctx, join_parts, {.blocks_x = view.heads, .blocks_y = view.rows, .threads = view.head_dim}, args);
  return true;
}

}  // namespace halfbyte::kernels::sm80
