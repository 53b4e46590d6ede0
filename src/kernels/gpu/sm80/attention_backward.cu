// Attention's backward pass in bf16 on `mma.sync`, as the two passes of `BackwardPass`. Bound by the tensor cores and
// shared memory. A block owns 64 rows of one head and each warp 16 of them; the other side streams through two stages.
#include "kernels/gpu/attention_backward_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/shared_tile.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kChannels = kTunedHeadDim;
constexpr int kTile = 64;
constexpr int kAtOnce = 32;  // streamed rows whose scores fit the registers beside the sums

using Tile = SharedTile<kTile, kChannels>;
using Pass = BackwardPass<Rows>;
using Scores = float[kAtOnce / 8][4];
using ChannelSums = float[kChannels / 8][4];

struct SharedStorage {
  Tile own[2];
  Tile other[2][2];  ///< by stage
};

/// The warp's rows of `own` times `kAtOnce` rows of `other`, from `first`.
__device__ __forceinline__ void multiply_rows(Scores& scores, Tile& own, Tile& other, int first) {
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += 16) {
    uint32_t a[4], b[4];
    own.load_a(a, threadIdx.x / kWarpSize * 16, channel);
#pragma unroll
    for (int row = 0; row < kAtOnce; row += 16) {
      other.load_b(b, first + row, channel);
      mma_bf16_pair(scores, row / 8, a, b);
    }
  }
}

__device__ __forceinline__ void add_weighted(ChannelSums& sums, const Scores& weights, Tile& other, int first) {
#pragma unroll
  for (int row = 0; row < kAtOnce; row += 16) {
    uint32_t a[4], b[4];
    pack_a(a, weights, row / 8);
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 16) {
      other.load_b_transposed(b, first + row, channel);
      mma_bf16_pair(sums, channel / 8, a, b);
    }
  }
}

__device__ __forceinline__ int own_row(int h) {
  return blockIdx.x * kTile + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * h;
}

/// Turns scores into weights, and the weights' gradients into the scores'.
template <bool kOwnsKeys>
__device__ __forceinline__ void weigh(const Pass& pass, int first_streamed, Scores& scores, Scores& gradients) {
  static_assert(kTile == kQueryTile, "every row of a tile has statistics");
#pragma unroll
  for (int i = 0; i < kAtOnce / 2; ++i) {
    const int streamed = first_streamed + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const int query = kOwnsKeys ? streamed : own_row(i / 2 % 2);
    float& weight = scores[i / 4][i % 4];
    weight = fast_exp2(fmaf(weight, pass.score_scale, -pass.statistics.log_sum(blockIdx.y, query)));
    if (streamed >= pass.rows) weight = 0;
    gradients[i / 4][i % 4] = weight * (gradients[i / 4][i % 4] - pass.statistics.mean(blockIdx.y, query));
  }
}

__device__ __forceinline__ void store(const ChannelSums& sums, float scale, const Rows& target, int rows) {
#pragma unroll
  for (int i = 0; i < kChannels / 4; ++i) {
    const float* two = &sums[i / 2][i % 2 * 2];
    const int pair = (blockIdx.y * kChannels + i / 2 * 8) / 2 + threadIdx.x % 4;
    if (own_row(i % 2) < rows) *target.at<uint32_t>(own_row(i % 2), pair) = pack_bf16(two[0] * scale, two[1] * scale);
  }
}

template <bool kOwnsKeys>
__global__ void __launch_bounds__(Tile::kThreads, 2) pass_tiles(const __grid_constant__ Pass pass) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  const auto start_copies = [&](Tile(&tiles)[2], const Rows(&sources)[2], int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) tiles[i].start_next_copy(sources[i], first, pass.rows, blockIdx.y * kChannels);
  };
  start_copies(shared.own, pass.own, blockIdx.x * kTile);
  start_copies(shared.other[0], pass.other, 0);
  ChannelSums by_scores = {}, by_weights = {};
  for (int first = 0, stage = 0; first < pass.rows; first += kTile, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (first + kTile < pass.rows) start_copies(shared.other[stage ^ 1], pass.other, first + kTile);
#pragma unroll 1
    for (int part = 0; part < kTile; part += kAtOnce) {
      Scores scores = {}, gradients = {};
      multiply_rows(scores, shared.own[0], shared.other[stage][0], part);
      multiply_rows(gradients, shared.own[1], shared.other[stage][1], part);
      weigh<kOwnsKeys>(pass, first + part, scores, gradients);
      add_weighted(by_scores, gradients, shared.other[stage][0], part);
      if (kOwnsKeys) add_weighted(by_weights, scores, shared.other[stage][1], part);
    }
  }
  store(by_scores, pass.scale, pass.gradients[0], pass.rows);
  if (kOwnsKeys) store(by_weights, 1, pass.gradients[1], pass.rows);
}

}  // namespace

void attention_backward(Context& ctx, const AttentionBackward& operands) {
  ctx.note_use("sm80.attention_backward");
  const Grid grid{.blocks_x = ceil_div(operands.d_out.rows(), kTile),
                  .blocks_y = operands.heads.query_heads(),
                  .threads = Tile::kThreads,
                  .shared_bytes = sizeof(SharedStorage)};
  const auto view = [](const Tensor& tensor) { return Rows(tensor); };
  launch(ctx, pass_tiles<true>, grid, Pass::of(operands, true, view));
  launch(ctx, pass_tiles<false>, grid, Pass::of(operands, false, view));
}

}  // namespace halfbyte::kernels::sm80
