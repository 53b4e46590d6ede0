// Tiled attention in bf16 or f16 with a running softmax on `mma.sync`, unmasked or causal over a cache. Bound by the
// tensor cores. A block takes 128 queries of one head and each warp 32 of them, so a fragment of K or V feeds two MMAs.
// With heads of 256 the registers hold half as many.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/attention.cuh"
#include "kernels/gpu/sm80/quantized_attention.h"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/vae.h"

namespace halfbyte::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = 64;
// With fewer queries, splitting each one's keys over blocks is faster.
constexpr int kFewestCachedRows = 16;

/// Slabs of 16 queries in a warp.
HB_HD constexpr int slabs_of(int head_dim) { return head_dim <= 128 ? 2 : 1; }
HB_HD constexpr int queries_of(int head_dim) { return kWarps * slabs_of(head_dim) * 16; }

template <int kHeadDim>
struct SharedStorage {
  SharedTile<queries_of(kHeadDim), kHeadDim> q;
  SharedTile<kKeys, kHeadDim> k, v;
};

/// A warp's queries. A thread holds two rows of each slab, here called its lines.
template <int kHeadDim, DType kType>
struct WarpAttention {
  static constexpr int kSlabs = slabs_of(kHeadDim);
  using Scores = float[kSlabs][kKeys / 8][4];

  float sums[kSlabs][kHeadDim / 8][4] = {};
  float largest[kSlabs * 2];
  float totals[kSlabs * 2];
  const int lane = threadIdx.x % kWarpSize;
  const int first_query = threadIdx.x / kWarpSize * kSlabs * 16;

  /// A sink is a first key, whose weight one thread of each row holds.
  __device__ explicit WarpAttention(float sink) {
#pragma unroll
    for (int line = 0; line < kSlabs * 2; ++line)
      largest[line] = sink, totals[line] = sink > -INFINITY && lane % 4 == 0;
  }

  __device__ int query_of(int line) const { return first_query + line * 8 + lane / 4; }

  __device__ void score(SharedStorage<kHeadDim>& shared, Scores& scores) const {
#pragma unroll
    for (int col = 0; col < kHeadDim; col += 16) {
      uint32_t q[kSlabs][4], k[4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) shared.q.load_a(q[slab], first_query + slab * 16, col);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        shared.k.load_b(k, key, col);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) mma_pair<kType>(scores[slab], key / 8, q[slab], k);
      }
    }
  }

  __device__ void mask(const AttentionView& view, int first_row, int first_key, Scores& scores) const {
#pragma unroll
    for (int line = 0; line < kSlabs * 2; ++line) {
      const int row = min(first_row + query_of(line), view.rows - 1);
      const int begin = view.first_key(row), end = view.end_key(row);
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (key < begin || key >= end) scores[line / 2][i / 2][line % 2 * 2 + i % 2] = -INFINITY;
      }
    }
  }

  __device__ void add_values(SharedStorage<kHeadDim>& shared, const Scores& weights) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t p[kSlabs][4], v[4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) pack_a<kType>(p[slab], weights[slab], key / 8);
#pragma unroll
      for (int col = 0; col < kHeadDim; col += 16) {
        shared.v.load_b_transposed(v, key, col);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) mma_pair<kType>(sums[slab], col / 8, p[slab], v);
      }
    }
  }

  __device__ void store(const AttentionView& view, int first_row, int head) const {
#pragma unroll
    for (int line = 0; line < kSlabs * 2; ++line) {
      const float total = reduce_lanes<Sum>(totals[line], 4), inverse = 1 / total;
      const int row = first_row + query_of(line);
      if (row >= view.rows) continue;
      if (lane % 4 == 0) view.keep_log_sum(row, head, largest[line], total);
#pragma unroll
      for (int piece = 0; piece < kHeadDim / 8; ++piece) {
        const float* two = &sums[line / 2][piece][line % 2 * 2];
        *view.out.at<uint32_t>(row, (head * kHeadDim + piece * 8) / 2 + lane % 4) =
            pack_halves<kType>(two[0] * inverse, two[1] * inverse);
      }
    }
  }
};

template <int kHeadDim, DType kType>
__global__ void __launch_bounds__(kThreads, 2) attend_in_tiles(const __grid_constant__ AttentionView view) {
  constexpr int kQueries = queries_of(kHeadDim);
  auto& shared = shared_storage<SharedStorage<kHeadDim>>();
  await_earlier_kernels();
  // Causal rows with the most keys start first. Without a mask, blocks that run together share one head's keys.
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  const bool is_causal = view.positions != nullptr;
  const int first_row = (is_causal ? gridDim.y - 1 - blockIdx.y : block % gridDim.y) * kQueries;
  const int last_row = min(first_row + kQueries, view.rows) - 1;
  const int head = is_causal ? blockIdx.x : block / gridDim.y;
  const Rows keys = view.keys_of(first_row, head);
  const Rows values = view.values_of(first_row, head);
  const int begin = view.first_key(first_row), end = view.end_key(last_row);
  const int all_see_from = view.first_key(last_row), all_see_until = view.end_key(first_row);

  shared.q.start_copy(view.q, first_row, view.rows, head * kHeadDim);
  shared.k.start_copy(keys, begin, end, 0);
  WarpAttention<kHeadDim, kType> warp(view.sink(head));
  for (int key = begin; key < end; key += kKeys) {
    await_copies<0>();
    __syncthreads();
    shared.v.start_next_copy(values, key, end, 0);
    typename WarpAttention<kHeadDim, kType>::Scores scores = {};
    warp.score(shared, scores);
    if (key < all_see_from || key + kKeys > all_see_until) warp.mask(view, first_row, key, scores);
    await_copies<0>();
    __syncthreads();
    if (key + kKeys < end) shared.k.start_next_copy(keys, key + kKeys, end, 0);
    sm80::advance_softmax(scores, warp.sums, view.score_scale, warp.largest, warp.totals);
    warp.add_values(shared, scores);
  }
  warp.store(view, first_row, head);
}

template <int kHeadDim, DType kType = DType::bf16>
void launch_tiled(Context& ctx, const AttentionView& view) {
  launch(ctx, attend_in_tiles<kHeadDim, kType>,
         {.blocks_x = view.heads,
          .blocks_y = ceil_div(view.rows, queries_of(kHeadDim)),
          .threads = kThreads,
          .shared_bytes = sizeof(SharedStorage<kHeadDim>)},
         view);
}

bool try_tiled(Context& ctx, const AttentionView& view) {
  if (!sm80::has_tiled_heads(view)) return false;
  ctx.note_use("sm80.attention");
  (view.head_dim == 64 ? launch_tiled<64> : view.head_dim == 128 ? launch_tiled<128> : launch_tiled<256>)(ctx, view);
  return true;
}

}  // namespace

void Sm80::cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                            int64_t window, const Tensor& sinks, const Tensor& out) const {
  AttentionView view(q, places, cache, window, out);
  view.sinks = sinks.data<float>();
  const bool shares_keys = places.one_run && q.rows() >= kFewestCachedRows;
  if (shares_keys ? try_tiled(ctx, view) : sm80::try_decode_attention(ctx, view)) return;
  Generic::cached_attention(ctx, q, places, cache, window, sinks, out);
}

void Sm80::attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const {
  if (options.mode != AttentionMode::exact)
    return sm80::attend(ctx, heads, sm80::quantize_heads(ctx, heads, options.transform, options.mode), options.mode,
                        out);
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  if (out.dtype() == DType::f16) {
    ctx.note_use("sm80.attention_f16");
    return launch_tiled<kF16HeadDim, DType::f16>(ctx, {heads, out});
  }
  const bool may_tile = !options.log_sums || suits_training(heads, {out});
  if (!may_tile || !try_tiled(ctx, {heads, out, options.log_sums}))
    Generic::attention(ctx, heads, {.log_sums = options.log_sums}, out);
}

bool Sm80::offers(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) const {
  if (mode == AttentionMode::exact) return true;
  return sm80::can_quantize_heads(dtype, head_dim) && (mode == AttentionMode::int8 || sm80::attends_in_e4m3(ctx));
}

}  // namespace halfbyte::kernels
