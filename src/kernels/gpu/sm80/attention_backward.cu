// Attention's backward pass in bf16 on `mma.sync`, in one pass of five GEMMs. Bound by the tensor cores and shared
// memory.
//
// A block holds 128 keys and values while tiles of 32 queries stream past. Registers cannot hold both dk and dv of
// enough keys for a fragment of q or d_out to feed several MMAs, so the warps work in two teams. One computes a tile's
// weights and adds to dv. A step later the other turns them into dS, in place, and adds to dk. After one more, all
// compute dq. The teams order their work so that one's arithmetic falls under the other's GEMMs.
//
// Every block of a head adds to the same f32 sums of dq. They do so in the order of their keys, each waiting on a
// counter for the one before, so the result repeats.
#include "kernels/gpu/attention_backward_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/shared_tile.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/gpu/sm80/tile_order.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kChannels = kTunedHeadDim;
constexpr int kPieces = kChannels / 8;
constexpr int kKeys = 128;
constexpr int kQueries = 32;
constexpr int kTeamThreads = 128;
constexpr int kThreads = 2 * kTeamThreads;
constexpr int kLines = 4;  // of 8 keys in a warp

/// The padding keeps `load_matrices` off each other's banks, with no swizzle to hold addresses for.
struct QueryTile {
  uint4 pieces[kQueries][kPieces + 1];
};

/// Piece t of a key holds queries 8n + 2t and the next for each n, which is what a thread has of its scores.
struct ScoreTile {
  uint4 pieces[kKeys][4];

  __device__ __forceinline__ uint4* at(int key, int piece) { return &pieces[key][piece ^ key / 2 % 4]; }
};

struct SharedStorage {
  SharedTile<kKeys, kChannels> k;
  QueryTile q[3], d_out[2];
  ScoreTile scores[3];
  float2 log_sums[2][kQueries / 2], means[2][kQueries / 2];
};

/// A tile of dq in the order of the registers that it comes from.
struct QuerySums {
  float values[16][kThreads];
};

/// A block waits for the one before it once in this many query tiles.
constexpr int kTurnTiles = 4;

struct BackwardArgs {
  Rows q, k, v, d_out;
  QueryStatistics statistics;
  Rows dq, dk, dv;
  QuerySums* dq_sums;  ///< [heads, query tiles]
  int* added;          ///< [heads, key tiles]: how many query tiles each block has added to
  int* tickets;
  int rows, query_tiles, key_tiles, heads, heads_at_once;
  float score_scale, scale;
};

using Scores = float[kLines / 2][kQueries / 8][4];
using QueryGradients = float[kQueries / 16][2][4];
using Pairs = uint32_t[kLines][kQueries / 8];

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

/// A warp's 32 keys: with `kMakesWeights` their k and dv, and otherwise their v and dk.
template <bool kMakesWeights>
class KeyHolder {
 public:
  __device__ KeyHolder(const BackwardArgs& args, SharedStorage& shared, int head, int key_tile)
      : args_(args), shared_(shared), head_(head), key_tile_(key_tile) {}

  __device__ __forceinline__ void run() {
    const int tiles = args_.query_tiles;
    if (kMakesWeights) shared_.k.start_copy(args_.k, first_key(), args_.rows, head_ * kChannels);
    start_copy<true>(0, 0);
    if constexpr (!kMakesWeights) load_own();
    int tile = 0;
#pragma unroll 1
    for (; tile < tiles + 2; ++tile) {
      // Without branches, the compiler can spread the arithmetic among the MMAs.
#pragma unroll 1
      for (; tile >= 2 && tile + 2 < tiles; ++tile) step<false>(tile);
      step<true>(tile);
    }
    sync_named(1, kThreads);
    if (threadIdx.x == 0) store_release(added(), INT32_MAX);
    store();
  }

 private:
  template <bool kIsAtEnd>
  __device__ __forceinline__ void step(int tile) {
    const auto exists = [&](int index) { return !kIsAtEnd || (index >= 0 && index < args_.query_tiles); };
    const int next = stage_ == 2 ? 0 : stage_ + 1, last = 3 - stage_ - next;
    await_copies<0>();
    sync_named(1, kThreads);
    if (exists(tile + 1)) start_copy<kIsAtEnd>(tile + 1, next);
    QueryGradients dq = {};
    if constexpr (kMakesWeights) {
      Scores scores = {};
      multiply_own(scores, shared_.q[stage_]);
      sum_over_keys(dq, shared_.scores[next]);
      if (exists(tile)) add_to_dv(scores, tile);
      if (exists(tile - 2)) add_to_dq(dq, tile - 2);
    } else {
      if (exists(tile - 1)) add_to_dk(last);
      sum_over_keys(dq, shared_.scores[next]);
      if (exists(tile - 2)) publish_turn(tile - 2), add_to_dq(dq, tile - 2);
      score_gradients(tile);
      if (exists(tile - 1)) await_turn(tile - 1);
    }
    stage_ = next;
  }

  __device__ int first_key() const { return key_tile_ * kKeys; }
  __device__ int* added() const { return args_.added + head_ * args_.key_tiles + key_tile_; }
  __device__ static int key_of(int line) { return threadIdx.x % kTeamThreads / kWarpSize * 32 + line * 8 + lane() / 4; }

  /// v stays in registers. Those who hold k need them for the weights, and read it from shared memory.
  __device__ __forceinline__ void load_own() {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const int key = min(first_key() + key_of(line), args_.rows - 1);
      const uint32_t* pairs = args_.v.at<uint32_t>(key, head_ * kChannels / 2 + lane() % 4);
#pragma unroll
      for (int piece = 0; piece < kChannels / 8; ++piece)
        own_[line / 2][piece / 2][piece % 2 * 2 + line % 2] = pairs[4 * piece];
    }
  }

  /// Each team copies the rows and the statistics that its scores need.
  template <bool kMayBeRagged>
  __device__ __forceinline__ void start_copy(int tile, int stage) const {
    const int thread = threadIdx.x % kTeamThreads, piece = thread % kPieces, row = thread / kPieces;
    const Rows& source = kMakesWeights ? args_.q : args_.d_out;
    QueryTile& target = kMakesWeights ? shared_.q[stage] : shared_.d_out[tile % 2];
    const uint32_t stride = static_cast<uint32_t>(source.stride_bytes);
    const char* column = source.data + (head_ * kPieces + piece) * sizeof(uint4);
#pragma unroll
    for (int offset = 0; offset < kQueries; offset += kTeamThreads / kPieces) {
      const uint32_t query = tile * kQueries + row + offset;
      const bool is_inside = !kMayBeRagged || query < args_.rows;
      copy_async(&target.pieces[row + offset][piece], column + uint64_t{is_inside ? query : 0} * stride, is_inside);
    }
    if (thread < kQueries / 4) {
      const int query = tile * kQueries + 4 * thread;
      copy_async(&(kMakesWeights ? shared_.log_sums : shared_.means)[tile % 2][2 * thread],
                 kMakesWeights ? &args_.statistics.log_sum(head_, query) : &args_.statistics.mean(head_, query), true);
    }
    commit_copies();
  }

  /// scores[key, query] += own other^T.
  __device__ __forceinline__ void multiply_own(Scores& scores, const QueryTile& other) {
    const uint4* rows = &other.pieces[lane() % 8 + lane() / 16 * 8][lane() / 8 % 2];
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      uint32_t a[kLines / 2][4], b[4];
#pragma unroll
      for (int slab = 0; slab < kLines / 2; ++slab) {
        if constexpr (kMakesWeights) shared_.k.load_a(a[slab], key_of(2 * slab) - lane() / 4, 16 * step);
      }
#pragma unroll
      for (int query = 0; query < kQueries; query += 16) {
        load_matrices(b, rows + query * (kPieces + 1) + 2 * step);
#pragma unroll
        for (int slab = 0; slab < kLines / 2; ++slab)
          mma_pair(scores[slab], query / 8, *(kMakesWeights ? &a[slab] : &own_[slab][step]), b);
      }
    }
  }

  /// Leaves `pairs` for the next step, and adds pairs[key, query] other[query, channel] to the sums.
  __device__ __forceinline__ void pass_on(const Pairs& pairs, ScoreTile& target, const QueryTile& other) {
#pragma unroll
    for (int line = 0; line < kLines; ++line)
      *target.at(key_of(line), lane() % 4) = make_uint4(pairs[line][0], pairs[line][1], pairs[line][2], pairs[line][3]);
    const uint4* rows = &other.pieces[lane() % 16][lane() / 16];
#pragma unroll
    for (int n = 0; n < kQueries / 8; n += 2) {
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        uint32_t b[4];
        load_matrices_transposed(b, rows + 8 * n * (kPieces + 1) + piece);
#pragma unroll
        for (int line = 0; line < kLines; line += 2) {
          const uint32_t a[] = {pairs[line][n], pairs[line + 1][n], pairs[line][n + 1], pairs[line + 1][n + 1]};
          mma_pair(sums_[line / 2], piece, a, b);
        }
      }
    }
  }

  __device__ __forceinline__ void add_to_dv(const Scores& scores, int tile) {
    Pairs weights;
#pragma unroll
    for (int n = 0; n < kQueries / 8; ++n) {
      const float2 log_sum = shared_.log_sums[tile % 2][4 * n + lane() % 4];
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const float* two = &scores[line / 2][n][line % 2 * 2];
        weights[line][n] = pack_bf16(fast_exp2(fmaf(two[0], args_.score_scale, -log_sum.x)),
                                     fast_exp2(fmaf(two[1], args_.score_scale, -log_sum.y)));
        // A missing key has a score of 0, whose weight could overflow.
        if (key_of(line) >= args_.rows - first_key()) weights[line][n] = 0;
      }
    }
    pass_on(weights, shared_.scores[stage_], shared_.d_out[tile % 2]);
  }

  /// The weights' gradients, less their means. Those of the two steps after the last tile are not used.
  __device__ __forceinline__ void score_gradients(int tile) {
    Scores& gradients = gradients_;
#pragma unroll
    for (int n = 0; n < kQueries / 8; ++n) {
      const float2 mean = shared_.means[tile % 2][4 * n + lane() % 4];
#pragma unroll
      for (int line = 0; line < kLines; ++line)
        gradients[line / 2][n][line % 2 * 2] = -mean.x, gradients[line / 2][n][line % 2 * 2 + 1] = -mean.y;
    }
    multiply_own(gradients, shared_.d_out[tile % 2]);
  }

  __device__ __forceinline__ void add_to_dk(int stage) {
    Pairs d_scores;
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const uint4 four = *shared_.scores[stage].at(key_of(line), lane() % 4);
      const uint32_t weights[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < kQueries / 8; ++n) {
        const float* two = &gradients_[line / 2][n][line % 2 * 2];
        d_scores[line][n] = pack_bf16(low_bf16(weights[n]) * two[0], high_bf16(weights[n]) * two[1]);
      }
    }
    pass_on(d_scores, shared_.scores[stage], shared_.q[stage]);
  }

  /// Each warp takes 16 channels.
  __device__ __forceinline__ void sum_over_keys(QueryGradients& dq, ScoreTile& d_scores) const {
    const uint4* keys = shared_.k.at(lane() % 16, threadIdx.x / kWarpSize * 2 + lane() / 16);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[4], b[4];
      load_matrices_transposed(b, keys + key * kPieces);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices_transposed(a, d_scores.at(lane() % 8 + lane() / 16 * 8, 2 * half + lane() / 8 % 2) + key * 4);
        mma_pair(dq[half], 0, a, b);
      }
    }
  }

  __device__ __forceinline__ void add_to_dq(const QueryGradients& dq, int tile) const {
    QuerySums& sums = args_.dq_sums[head_ * args_.query_tiles + tile];
#pragma unroll
    for (int i = 0; i < 16; ++i) add_to_global(&sums.values[i][threadIdx.x], dq[i / 8][i / 4 % 2][i % 4]);
  }

  /// The block's last barrier came after its additions to the tiles before `tile`, which have long arrived.
  __device__ __forceinline__ void publish_turn(int tile) const {
    if (threadIdx.x == kTeamThreads + kWarpSize && tile % kTurnTiles == 0) store_release(added(), tile);
  }

  /// Waits until the block may add to `tile`, and to the others of its turn.
  __device__ __forceinline__ void await_turn(int tile) const {
    if (threadIdx.x != kTeamThreads || tile % kTurnTiles != 0 || key_tile_ == 0) return;
    while (load_acquire(added() - 1) < tile + kTurnTiles) {
    }
  }

  __device__ __forceinline__ void store() const {
    const Rows& target = kMakesWeights ? args_.dv : args_.dk;
    const float scale = kMakesWeights ? 1 : args_.scale;
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      if (first_key() + key_of(line) >= args_.rows) continue;
      uint32_t* pairs = target.at<uint32_t>(first_key() + key_of(line), head_ * kChannels / 2 + lane() % 4);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const float* two = &sums_[line / 2][piece][line % 2 * 2];
        pairs[4 * piece] = pack_bf16(two[0] * scale, two[1] * scale);
      }
    }
  }

  const BackwardArgs& args_;
  SharedStorage& shared_;
  const int head_, key_tile_;
  int stage_ = 0;  ///< the step modulo 3
  Scores gradients_ = {};
  uint32_t own_[kLines / 2][kChannels / 16][4];
  float sums_[kLines / 2][kPieces][4] = {};
};

// Blocks take their work in the order in which they start, so none waits for one that has no multiprocessor yet.
__global__ void __launch_bounds__(kThreads, 1) attention_backward_tiles(const __grid_constant__ BackwardArgs args) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  uint32_t& ticket = shared.scores[2].pieces[0][0].x;  // nothing else is free
  if (threadIdx.x == 0) ticket = atomicAdd(args.tickets, 1);
  __syncthreads();
  const BandedTile work(shuffle_from(static_cast<int>(ticket), 0), args.heads_at_once, args.heads, args.key_tiles);
  if (threadIdx.x < kTeamThreads) {
    KeyHolder<true>(args, shared, work.down, work.across).run();
  } else {
    KeyHolder<false>(args, shared, work.down, work.across).run();
  }
}

__global__ void __launch_bounds__(kThreads) round_query_sums(const __grid_constant__ BackwardArgs args) {
  await_earlier_kernels();
  const QuerySums& sums = args.dq_sums[blockIdx.y * args.query_tiles + blockIdx.x];
#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    const int piece = i / 8 * 2 + i / 2 % 2, place = lane() / 4;  // in a `ScoreTile`
    const int query = blockIdx.x * kQueries + place / 2 * 8 + 2 * piece + place % 2;
    const int pair = blockIdx.y * kChannels / 2 + threadIdx.x / kWarpSize * 8 + i / 4 % 2 * 4 + lane() % 4;
    const uint32_t rounded =
        pack_bf16(sums.values[i][threadIdx.x] * args.scale, sums.values[i + 1][threadIdx.x] * args.scale);
    if (query < args.rows) *args.dq.at<uint32_t>(query, pair) = rounded;
  }
}

}  // namespace

void attention_backward(Context& ctx, const AttentionBackward& operands) {
  ctx.note_use("sm80.attention_backward");
  const auto& [heads, d_out, statistics, gradients] = operands;
  const int64_t query_tiles = ceil_div(d_out.rows(), kQueries), key_tiles = ceil_div(d_out.rows(), kKeys);
  const Tensor dq_sums = ctx.empty({heads.query_heads() * query_tiles, kQueries * kChannels}, DType::f32);
  const Tensor counters = ctx.empty({1 + heads.query_heads() * key_tiles}, DType::i32);
  ctx.fill_zero(dq_sums);
  ctx.fill_zero(counters);
  // Each block follows the one before it by a turn and a few steps. Short heads must overlap to fill the GPU.
  const int64_t heads_at_once = ceil_div(ctx.gpu().multiprocessors * (kTurnTiles + 12), query_tiles);
  const BackwardArgs args{heads.q,
                          heads.k,
                          heads.v,
                          d_out,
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
                          static_cast<int>(heads.query_heads()),
                          static_cast<int>(heads_at_once),
                          log2_score_scale(kChannels),
                          static_cast<float>(1 / std::sqrt(kChannels))};
  launch(ctx, attention_backward_tiles,
         {.blocks_x = heads.query_heads() * key_tiles, .threads = kThreads, .shared_bytes = sizeof(SharedStorage)},
         args);
  launch(ctx, round_query_sums, {.blocks_x = query_tiles, .blocks_y = heads.query_heads(), .threads = kThreads}, args);
}

}  // namespace halfbyte::kernels::sm80
