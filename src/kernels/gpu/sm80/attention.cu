// Tiled bf16 attention with a running softmax on `mma.sync`, unmasked or causal over a cache. Bound by the tensor
// cores. A block takes 128 queries of one head and each warp 32 of them, so a fragment of K or V feeds two MMAs.
#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSlabs = 2;  // of 16 queries, in a warp
constexpr int kQueries = kWarps * kSlabs * 16;
constexpr int kKeys = 64;
// With fewer queries, splitting each one's keys over blocks is faster.
constexpr int kFewestCachedRows = 16;

/// Rows of bf16 whose 16-byte pieces are swizzled, so that `load_matrices` touches each bank once.
template <int kRows, int kHeadDim>
struct SharedTile {
  static constexpr int kPieces = kHeadDim / 8;
  uint4 pieces[kRows][kPieces];

  __device__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8]; }

  /// Rows from `end` on become zeros: what lies there may be NaN, which a weight of 0 would not remove.
  __device__ void start_copy(const Rows& source, int first, int end, int col) {
    const int piece = threadIdx.x % kPieces;
#pragma unroll
    for (int offset = 0; offset < kRows; offset += kThreads / kPieces) {
      const int row = offset + threadIdx.x / kPieces;
      copy_async(at(row, piece), source.at<uint16_t>(min(first + row, end - 1), col + piece * 8), first + row < end);
    }
    commit_copies();
  }
};

template <int kHeadDim>
struct SharedStorage {
  SharedTile<kQueries, kHeadDim> q;
  SharedTile<kKeys, kHeadDim> k, v;
};

using Scores = float[kSlabs][kKeys / 8][4];

/// A warp's queries. A thread holds two rows of each slab, here called its lines.
template <int kHeadDim>
struct WarpAttention {
  float sums[kSlabs][kHeadDim / 8][4] = {};
  float largest[kSlabs * 2] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  float totals[kSlabs * 2] = {};
  const int lane = threadIdx.x % kWarpSize;
  const int first_query = threadIdx.x / kWarpSize * kSlabs * 16;

  __device__ int query_of(int line) const { return first_query + line * 8 + lane / 4; }

  __device__ void score(SharedStorage<kHeadDim>& shared, Scores& scores) const {
#pragma unroll
    for (int piece = 0; piece < kHeadDim / 8; piece += 2) {
      uint32_t q[kSlabs][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        load_matrices(q[slab], shared.q.at(first_query + slab * 16 + lane % 16, piece + lane / 16));
#pragma unroll
      for (int eight = 0; eight < kKeys / 8; eight += 2) {
        uint32_t k[4];
        load_matrices(k, shared.k.at(eight * 8 + lane % 8 + lane / 16 * 8, piece + lane / 8 % 2));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma_bf16(scores[slab][eight], q[slab], k[0], k[1]);
          mma_bf16(scores[slab][eight + 1], q[slab], k[2], k[3]);
        }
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

  __device__ void exponentiate(float scale, Scores& scores) {
#pragma unroll
    for (int line = 0; line < kSlabs * 2; ++line) {
      const auto score = [&](int i) -> float& { return scores[line / 2][i / 2][line % 2 * 2 + i % 2]; };
      float top = score(0);
#pragma unroll
      for (int i = 1; i < kKeys / 4; ++i) top = fmaxf(top, score(i));
      const float raised = fmaxf(largest[line], reduce_lanes<Max>(top, 4) * scale);
      const float offset = raised == -INFINITY ? 0 : raised;  // a window may hide a whole tile
      const float earlier = fast_exp2(largest[line] - offset);
      largest[line] = raised;
      totals[line] *= earlier;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) totals[line] += score(i) = fast_exp2(fmaf(score(i), scale, -offset));
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; ++i) sums[line / 2][i / 2][line % 2 * 2 + i % 2] *= earlier;
    }
  }

  __device__ void add_values(SharedStorage<kHeadDim>& shared, const Scores& weights) {
#pragma unroll
    for (int eight = 0; eight < kKeys / 8; eight += 2) {
      uint32_t p[kSlabs][4];
#pragma unroll
      for (int i = 0; i < kSlabs * 4; ++i) {
        const float* two = &weights[i / 4][eight + i / 2 % 2][i % 2 * 2];
        p[i / 4][i % 4] = pack_bf16(two[0], two[1]);
      }
#pragma unroll
      for (int piece = 0; piece < kHeadDim / 8; piece += 2) {
        uint32_t v[4];
        load_matrices_transposed(v, shared.v.at(eight * 8 + lane % 16, piece + lane / 16));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma_bf16(sums[slab][piece], p[slab], v[0], v[1]);
          mma_bf16(sums[slab][piece + 1], p[slab], v[2], v[3]);
        }
      }
    }
  }

  __device__ void store(const AttentionView& view, int first_row, int head) const {
#pragma unroll
    for (int line = 0; line < kSlabs * 2; ++line) {
      const float inverse = 1 / reduce_lanes<Sum>(totals[line], 4);
      const int row = first_row + query_of(line);
      if (row >= view.rows) continue;
#pragma unroll
      for (int piece = 0; piece < kHeadDim / 8; ++piece) {
        const float* two = &sums[line / 2][piece][line % 2 * 2];
        *view.out.at<uint32_t>(row, (head * kHeadDim + piece * 8) / 2 + lane % 4) =
            pack_bf16(two[0] * inverse, two[1] * inverse);
      }
    }
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2) attend_in_tiles(const __grid_constant__ AttentionView view) {
  auto& shared = shared_storage<SharedStorage<kHeadDim>>();
  await_earlier_kernels();
  const int first_row = (gridDim.x - 1 - blockIdx.x) * kQueries;  // causal rows with the most keys start first
  const int last_row = min(first_row + kQueries, view.rows) - 1;
  const int head = blockIdx.y;
  const Rows keys = view.keys_of(first_row, head);
  const Rows values = view.values_of(first_row, head);
  const int begin = view.first_key(first_row), end = view.end_key(last_row);
  const int all_see_from = view.first_key(last_row), all_see_until = view.end_key(first_row);

  shared.q.start_copy(view.q, first_row, view.rows, head * kHeadDim);
  shared.k.start_copy(keys, begin, end, 0);
  WarpAttention<kHeadDim> warp;
  for (int key = begin; key < end; key += kKeys) {
    await_copies<0>();
    __syncthreads();
    shared.v.start_copy(values, key, end, 0);
    Scores scores = {};
    warp.score(shared, scores);
    if (key < all_see_from || key + kKeys > all_see_until) warp.mask(view, first_row, key, scores);
    await_copies<0>();
    __syncthreads();
    if (key + kKeys < end) shared.k.start_copy(keys, key + kKeys, end, 0);
    warp.exponentiate(view.score_scale, scores);
    warp.add_values(shared, scores);
  }
  warp.store(view, first_row, head);
}

bool try_tiled(Context& ctx, const AttentionView& view) {
  if (!view.q.is_bf16 || !view.is_aligned || (view.head_dim != 64 && view.head_dim != 128)) return false;
  ctx.note_use("sm80.attention");
  const bool is_narrow = view.head_dim == 64;
  launch(ctx, is_narrow ? attend_in_tiles<64> : attend_in_tiles<128>,
         {.blocks_x = ceil_div(view.rows, kQueries),
          .blocks_y = view.heads,
          .threads = kThreads,
          .shared_bytes = static_cast<int>(is_narrow ? sizeof(SharedStorage<64>) : sizeof(SharedStorage<128>))},
         view);
  return true;
}

}  // namespace

void Sm80::cached_attention(Context& ctx, const Tensor& q, const RowPlaces& places, const KvCache& cache,
                            int64_t window, const Tensor& out) const {
  if (places.one_run && q.rows() >= kFewestCachedRows && try_tiled(ctx, {q, places, cache, window, out})) return;
  Generic::cached_attention(ctx, q, places, cache, window, out);
}

void Sm80::attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                     const Tensor& out) const {
  if (!transform.is_identity()) transform_heads(ctx, heads, transform);
  if (!try_tiled(ctx, {heads, out})) Generic::attention(ctx, heads, {}, mode, out);
}

}  // namespace halfbyte::kernels
