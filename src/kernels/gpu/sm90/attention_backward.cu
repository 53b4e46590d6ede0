// Attention's backward pass on bf16 heads of 128, in one pass of five GEMMs. The GPU's power limit binds it.
//
// A block holds 128 keys and values, 64 for each of two maths warpgroups, which keep dk and dv in registers while
// tiles of 64 queries stream past. Scores are computed transposed, so they are already the first operand of the
// GEMMs for dk and dv. dq needs both warpgroups' dS, which goes through shared memory; they take that GEMM for
// alternate tiles, one tile late, so that neither waits for the other.
//
// Every block of a head adds to the same f32 sums of dq. They do so in the order of their keys, each waiting on a
// counter for the one before, so the result repeats. Blocks soon fall into step, and then seldom wait.
#include "kernels/gpu/attention_backward_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/ordered_sums.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

constexpr int kChannels = kTunedHeadDim;
constexpr int kBoxes = 2 * kChannels / kBoxBytes;
constexpr int kGroups = 2;
constexpr int kKeys = 64 * kGroups;
constexpr int kStages = 2;

using Scores = Sums<float, kQueryTile>;
using ChannelSums = Sums<float, kChannels>;
using Fragments = uint32_t[kQueryTile / 16][4];

/// A tile of dq in the order of the registers that it comes from.
struct QuerySums {
  float4 fours[kChannels / 8][kWarpgroupSize];
};

/// What belongs to the query tiles for which one warpgroup computes dq.
struct Handover {
  Barrier scores_filled, scores_drained, sums_filled, sums_drained;
};

struct SharedStorage {
  Box<kKeys> k[kBoxes], v[kBoxes];
  Box<kQueryTile> q[kStages][kBoxes], d_out[kStages][kBoxes];
  Box<kKeys> d_scores[kGroups];  ///< [key][query]
  QuerySums dq[kGroups];
  float2 statistics[kStages][2][kQueryTile / 2];
  Ring<kStages, 1> ring;
  Handover handovers[kGroups];
  Barrier keys_filled;
  int ticket;
};
static_assert(sizeof(SharedStorage) <= kMostSharedBytes);

struct BackwardArgs {
  CUtensorMap q, k, v, d_out;
  QueryStatistics statistics;
  Rows dq, dk, dv;
  QuerySums* dq_sums;  ///< [heads, query tiles]
  int* turns;          ///< likewise: the key tiles that have been added
  int* tickets;
  int rows, query_tiles, key_tiles;
  float score_scale, scale;
};

/// Blocks take their work in the order in which they start, so none waits for one that has no multiprocessor yet.
struct Work {
  int head, key_tile;
};

__device__ void load_tiles(const BackwardArgs& args, SharedStorage& shared, Work work) {
  const auto load = [&](auto& boxes, const CUtensorMap& map, int row, Barrier& filled) {
    for (int box = 0; box < kBoxes; ++box)
      load_box(&boxes[box], map, (work.head * kBoxes + box) * kBoxBytes, row, filled);
  };
  shared.keys_filled.arrive_expecting(sizeof shared.k + sizeof shared.v);
  load(shared.k, args.k, work.key_tile * kKeys, shared.keys_filled);
  load(shared.v, args.v, work.key_tile * kKeys, shared.keys_filled);
  Cursor<kStages> cursor;
  for (int query = 0; query < args.rows; query += kQueryTile, cursor.advance()) {
    Barrier& filled = shared.ring.claim(cursor, 2 * sizeof shared.q[0] + sizeof shared.statistics[0]);
    load(shared.q[cursor.stage], args.q, query, filled);
    load(shared.d_out[cursor.stage], args.d_out, query, filled);
    load_bytes(shared.statistics[cursor.stage], &args.statistics.log_sum(work.head, query), sizeof shared.statistics[0],
               filled);
  }
}

/// Adds the tiles of dq that `group` computes to their sums.
__device__ void add_tiles(const BackwardArgs& args, SharedStorage& shared, Work work, int group) {
  Handover& handover = shared.handovers[group];
  for (int tile = group; tile < args.query_tiles; tile += kGroups) {
    const int index = work.head * args.query_tiles + tile;
    handover.sums_filled.wait(tile / kGroups % 2);
    if (work.key_tile == 0) {
      store_bytes(&args.dq_sums[index], &shared.dq[group], sizeof(QuerySums));
    } else {
      await_count(&args.turns[index], work.key_tile);
      add_floats(&args.dq_sums[index], &shared.dq[group], sizeof(QuerySums));
    }
    await_stores<0>();
    handover.sums_drained.arrive_in(0);
    publish_count_after_stores(&args.turns[index], work.key_tile + 1);
  }
}

__device__ __forceinline__ void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) barrier.arrive_in(0);
}

__device__ __forceinline__ int row_in_group(int h) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * h;
}

/// Writes columns 8j + 2t and the next of a thread's two rows.
__device__ __forceinline__ void store_four(float4 four, float scale, const Rows& target, int first_row, int rows,
                                           int head, int j) {
  const int pair = (head * kChannels + 8 * j) / 2 + threadIdx.x % 4;
  const int upper = first_row + row_in_group(0), lower = upper + 8;
  if (upper < rows) *target.at<uint32_t>(upper, pair) = pack_bf16(four.x * scale, four.y * scale);
  if (lower < rows) *target.at<uint32_t>(lower, pair) = pack_bf16(four.z * scale, four.w * scale);
}

__device__ __forceinline__ float4 four_of(const ChannelSums& sums, int j) {
  return make_float4(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]);
}

/// A maths warpgroup.
class KeyHolder {
 public:
  __device__ KeyHolder(const BackwardArgs& args, SharedStorage& shared, Work work, int group)
      : args_(args), shared_(shared), head_(work.head), first_key_(work.key_tile * kKeys + 64 * group), group_(group) {}

  __device__ __forceinline__ void run() {
    static_assert(kStages == 2 && kGroups == 2, "a tile's stage and its handover are both tile % 2");
    shared_.keys_filled.wait(0);
#pragma unroll 1
    for (int tile = 0; tile <= args_.query_tiles; ++tile) {
      if (tile < args_.query_tiles) take_queries(tile % 2, tile / 2 % 2);
      if (tile > 0 && tile % 2 != group_) sum_over_keys((tile - 1) / 2 % 2);
    }
#pragma unroll
    for (int j = 0; j < kChannels / 8; ++j) {
      store_four(four_of(dk_, j), args_.scale, args_.dk, first_key_, args_.rows, head_, j);
      store_four(four_of(dv_, j), 1, args_.dv, first_key_, args_.rows, head_, j);
    }
  }

 private:
  /// Starts scores[key, query] = own other^T.
  __device__ __forceinline__ void start_scores(Scores& scores, const Box<kKeys>* own, const Box<kQueryTile>* other) {
    const uint64_t a = describe(own->pieces[64 * group_]), b = describe(other);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kBoxes * kStepsPerBox; ++step) {
      const int box = step / kStepsPerBox, byte = step % kStepsPerBox * 32;
      mma_bf16(scores, advance(a, box * sizeof *own + byte), advance(b, box * sizeof *other + byte), step > 0);
    }
    commit_mmas();
  }

  /// Starts sums[key, channel] += weights[key, query] other[query, channel].
  __device__ __forceinline__ void start_sum(ChannelSums& sums, const Fragments& weights, const Box<kQueryTile>* other) {
    const uint64_t b = describe(other, sizeof *other);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kQueryTile / 16; ++step)
      mma_bf16_transposed(sums, weights[step], advance(b, step * 16 * kBoxBytes), true);
    commit_mmas();
  }

  __device__ __forceinline__ void exponentiate(Scores& scores, const float2* log_sums, Fragments& weights) const {
    // A missing key has a score of 0, whose weight could overflow.
    if (first_key_ + 64 > args_.rows) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i)
        scores[i] = first_key_ + row_in_group(i / 2 % 2) < args_.rows ? scores[i] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; i += 2) {
      const float2 log_sum = log_sums[i / 4 * 4];
      scores[i] = fast_exp2(fmaf(scores[i], args_.score_scale, -log_sum.x));
      scores[i + 1] = fast_exp2(fmaf(scores[i + 1], args_.score_scale, -log_sum.y));
      weights[i / 8][i / 2 % 4] = pack_bf16(scores[i], scores[i + 1]);
    }
  }

  // Each GEMM starts before the arithmetic on the result of the one before it.
  __device__ __forceinline__ void take_queries(int stage, int parity) {
    Scores scores, d_weights;
    Fragments weights, d_scores;
    shared_.ring.await({stage, parity});
    start_scores(scores, shared_.k, shared_.q[stage]);
    start_scores(d_weights, shared_.v, shared_.d_out[stage]);
    await_mmas<1>();
    scores.pin();
    exponentiate(scores, &shared_.statistics[stage][0][threadIdx.x % 4], weights);
    start_sum(dv_, weights, shared_.d_out[stage]);
    await_mmas<1>();
    d_weights.pin();
#pragma unroll
    for (int i = 0; i < scores.kSize; i += 2) {
      const float2 mean = shared_.statistics[stage][1][i / 4 * 4 + threadIdx.x % 4];
      d_scores[i / 8][i / 2 % 4] =
          pack_bf16(scores[i] * (d_weights[i] - mean.x), scores[i + 1] * (d_weights[i + 1] - mean.y));
    }
    start_sum(dk_, d_scores, shared_.q[stage]);
    hand_over(d_scores, stage, parity);
    await_mmas<0>();
    dk_.pin();
    dv_.pin();
    shared_.ring.drained[stage].arrive();  // every thread, as each has read the statistics
  }

  __device__ __forceinline__ void hand_over(const Fragments& d_scores, int owner, int parity) {
    Handover& handover = shared_.handovers[owner];
    const int lane = threadIdx.x % kWarpSize, row = threadIdx.x / kWarpSize * 16 + lane % 16;
    handover.scores_drained.wait(parity ^ 1);
#pragma unroll
    for (int step = 0; step < kQueryTile / 16; ++step) {
      const auto& four = d_scores[step];
      store_matrices(shared_.d_scores[owner].at(row, 2 * step + lane / 16), four[0], four[1], four[2], four[3]);
    }
    publish_to_tma();
    arrive_as_warp(handover.scores_filled);
  }

  /// dq of this group's latest tile, over the block's keys.
  __device__ __forceinline__ void sum_over_keys(int parity) {
    Handover& handover = shared_.handovers[group_];
    const uint64_t a = describe(&shared_.d_scores[group_]), b = describe(shared_.k, sizeof shared_.k[0]);
    ChannelSums dq;
    handover.scores_filled.wait(parity);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      mma_bf16_both_transposed(dq, advance(a, step * 16 * kBoxBytes), advance(b, step * 16 * kBoxBytes), step > 0);
    commit_mmas();
    handover.sums_drained.wait(parity ^ 1);
    await_mmas<0>();
    dq.pin();
    arrive_as_warp(handover.scores_drained);
#pragma unroll
    for (int j = 0; j < kChannels / 8; ++j) shared_.dq[group_].fours[j][threadIdx.x % kWarpgroupSize] = four_of(dq, j);
    publish_to_tma();
    arrive_as_warp(handover.sums_filled);
  }

  const BackwardArgs& args_;
  SharedStorage& shared_;
  const int head_, first_key_, group_;
  ChannelSums dk_{}, dv_{};
};

__global__ void __launch_bounds__((kGroups + 1) * kWarpgroupSize, 1)
    attention_backward_tiles(const __grid_constant__ BackwardArgs args) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  if (threadIdx.x == 0) {
    shared.ticket = atomicAdd(args.tickets, 1);
    shared.ring.init(kGroups * kWarpgroupSize);
    shared.keys_filled.init(1);
    for (Handover& handover : shared.handovers) {
      handover.scores_filled.init(4 * kGroups), handover.scores_drained.init(4);
      handover.sums_filled.init(4), handover.sums_drained.init(1);
    }
  }
  publish_barriers();
  const int ticket = shuffle_from(shared.ticket, 0);
  const Work work{ticket / args.key_tiles, ticket % args.key_tiles};
  const int group = warpgroup_index();
  if (group == kGroups) {
    give_up_registers<24>();
    const int warp = threadIdx.x % kWarpgroupSize / kWarpSize;
    if (threadIdx.x % kWarpSize == 0 && warp == kGroups) load_tiles(args, shared, work);
    if (threadIdx.x % kWarpSize == 0 && warp < kGroups) add_tiles(args, shared, work, warp);
  } else {
    claim_registers<240>();
    KeyHolder(args, shared, work, group).run();
  }
}

__global__ void __launch_bounds__(kWarpgroupSize) round_query_sums(const __grid_constant__ BackwardArgs args) {
  await_earlier_kernels();
  const QuerySums& sums = args.dq_sums[blockIdx.y * args.query_tiles + blockIdx.x];
  float4 fours[kChannels / 8];
#pragma unroll
  for (int j = 0; j < kChannels / 8; ++j) fours[j] = sums.fours[j][threadIdx.x];
#pragma unroll
  for (int j = 0; j < kChannels / 8; ++j)
    store_four(fours[j], args.scale, args.dq, blockIdx.x * kQueryTile, args.rows, blockIdx.y, j);
}

}  // namespace

void attention_backward(Context& ctx, const AttentionBackward& operands) {
  ctx.note_use("sm90.attention_backward");
  const auto& [heads, d_out, statistics, gradients] = operands;
  const int64_t query_tiles = ceil_div(d_out.rows(), kQueryTile), key_tiles = ceil_div(d_out.rows(), kKeys);
  const Tensor dq_sums = ctx.empty({heads.query_heads() * query_tiles, kQueryTile * kChannels}, DType::f32);
  const Tensor counters = ctx.empty({1 + dq_sums.rows()}, DType::i32);
  ctx.fill_zero(counters);
  const BackwardArgs args{make_tensor_map(heads.q, kQueryTile),
                          make_tensor_map(heads.k, kKeys),
                          make_tensor_map(heads.v, kKeys),
                          make_tensor_map(d_out, kQueryTile),
                          statistics,
                          gradients.q,
                          gradients.k,
                          gradients.v,
                          dq_sums.data<QuerySums>(),
                          counters.data<int>() + 1,
                          counters.data<int>(),
                          static_cast<int>(d_out.rows()),
                          static_cast<int>(query_tiles),
                          static_cast<int>(key_tiles),
                          log2_score_scale(kChannels),
                          static_cast<float>(1 / std::sqrt(kChannels))};
  launch(ctx, attention_backward_tiles,
         {.blocks_x = heads.query_heads() * key_tiles,
          .threads = (kGroups + 1) * kWarpgroupSize,
          .shared_bytes = sizeof(SharedStorage)},
         args);
  launch(ctx, round_query_sums, {.blocks_x = query_tiles, .blocks_y = heads.query_heads(), .threads = kWarpgroupSize},
         args);
}

}  // namespace halfbyte::kernels::sm90
