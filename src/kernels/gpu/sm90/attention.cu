// Unmasked attention on heads of 128, in bf16 or with 8-bit operands. The tensor cores and the card's power limit bind
// it in bf16; in 8 bits the exponentials take as long as the products, and all depends on running them side by side.
//
// A loading warp streams tiles of 128 keys and values, shared across a cluster. Each maths warpgroup holds 64 queries;
// they take turns at the tensor cores, so that one's softmax runs under the others' products. Tiles go from the last
// to the first, so only the opening one needs a mask.
#include <cstdlib>

#include "kernels/attention_recipe.h"
#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

template <AttentionMode kMode, int kMathsGroups, bool kOverlapsOwn, int kTurnKind, int kClusterSize = 2,
          bool kHoldsQ = false>
struct Tiling {
  static constexpr bool kInt8Scores = kMode != AttentionMode::exact;
  static constexpr bool kFp8Values = kMode == AttentionMode::int8_fp8;
  static constexpr int kGroups = kMathsGroups;
  static constexpr bool kOverlaps = kOverlapsOwn;
  static constexpr int kTurns = kTurnKind;
  static constexpr int kCluster = kClusterSize;
  static constexpr bool kQInRegisters = kHoldsQ;
  static constexpr int kQueries = 64 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  static constexpr int kQkBoxes = kInt8Scores ? 1 : 2;
  static constexpr int kValueBoxes = kFp8Values ? 1 : 2;
  static constexpr int kStages = kInt8Scores ? 3 : 2;
  static constexpr int kValueSteps = kValueBoxes * kStepsPerBox;
};

// E4M3 sums leave the tensor core's short accumulator after this many tiles, which keeps its loss under 1%.
constexpr int kTilesPerFlush = 8;

template <class Tile>
struct SharedStorage {
  Box<Tile::kQueries> q[Tile::kQkBoxes];
  Box<kKeyTile> k[Tile::kStages][Tile::kQkBoxes];
  Box<kKeyTile> v[Tile::kStages][Tile::kValueBoxes];
  float4 k_scales[Tile::kStages][kKeyTile / 4];
  float4 flushed[Tile::kFp8Values ? kHeadDim / 8 : 1][Tile::kGroups * kWarpgroupSize];
  Ring<Tile::kStages, Tile::kCluster> k_ring, v_ring;
  Barrier q_filled;
};

struct OperandMap {
  CUtensorMap map;
  int head_rows, head_bytes;
};

struct AttentionArgs {
  OperandMap q, k, v;
  Rows out;
  const float *q_scales, *k_scales, *v_means, *v_amax;
  int queries, keys, tiles, heads_per_key;
  float score_scale;
};

/// Each block of the cluster loads its share of the rows for all.
template <class Tile, int kBoxes>
__device__ void load_tile(Box<kKeyTile> (&boxes)[kBoxes], const OperandMap& operand, int head, int tile,
                          Barrier& filled) {
  const int first = blockIdx.x % Tile::kCluster * (kKeyTile / Tile::kCluster);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    load_box<Tile::kCluster>(boxes[box].pieces[first], operand.map, head * operand.head_bytes + box * kBoxBytes,
                             head * operand.head_rows + tile * kKeyTile + first, filled);
  }
}

template <class Tile>
__device__ void load_tiles(const AttentionArgs& args, SharedStorage<Tile>& shared) {
  const int head = blockIdx.y;
  const int key_head = head / args.heads_per_key;
  shared.q_filled.arrive_expecting(sizeof shared.q);
  for (int box = 0; box < Tile::kQkBoxes; ++box) {
    load_box(&shared.q[box], args.q.map, head * args.q.head_bytes + box * kBoxBytes,
             head * args.q.head_rows + blockIdx.x * Tile::kQueries, shared.q_filled);
  }
  constexpr int kScaleBytes = Tile::kInt8Scores ? sizeof shared.k_scales[0] : 0;
  Cursor<Tile::kStages> k_cursor, v_cursor;
  // Keys run one tile ahead of values, as they are used.
  for (int tile = args.tiles - 1; tile >= -1; --tile) {
    if (tile >= 0) {
      Barrier& filled = shared.k_ring.claim(k_cursor, sizeof shared.k[0] + kScaleBytes);
      load_tile<Tile>(shared.k[k_cursor.stage], args.k, key_head, tile, filled);
      if (Tile::kInt8Scores)
        load_bytes(shared.k_scales[k_cursor.stage], args.k_scales + key_head * args.k.head_rows + tile * kKeyTile,
                   kScaleBytes, filled);
      k_cursor.advance();
    }
    if (tile + 1 < args.tiles) {
      load_tile<Tile>(shared.v[v_cursor.stage], args.v, key_head, tile + 1,
                      shared.v_ring.claim(v_cursor, sizeof shared.v[0]));
      v_cursor.advance();
    }
  }
}

/// A maths warpgroup. A thread holds two rows, h = 0 and 1, of the scores and of the output.
template <class Tile>
class Attender {
 public:
  __device__ Attender(const AttentionArgs& args, SharedStorage<Tile>& shared, int group)
      : args_(args), shared_(shared), group_(group) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float q_scale =
          Tile::kInt8Scores ? args.q_scales[blockIdx.y * args.q.head_rows + min(query(h), args.queries - 1)] : 1;
      // Above zero, so that a masked score stays minus infinity when it is scaled.
      row_scales_[h] = device_grow_amax(1e-18F, q_scale * args.score_scale);
    }
#pragma unroll
    for (int j = 0; j < kHeadDim / 8 && Tile::kFp8Values; ++j) shared.flushed[j][threadIdx.x] = {};
  }

  __device__ __forceinline__ void run() {
    if (group_ == Tile::kGroups - 1) pass_turn();
    shared_.q_filled.wait(0);
    if constexpr (Tile::kQInRegisters) {
#pragma unroll
      for (int step = 0; step < kStepsPerBox; ++step)
        load_matrices(q_[step], shared_.q[0].at(threadIdx.x / kWarpSize * 16 + threadIdx.x % 16,
                                                2 * step + threadIdx.x / 16 % 2));
    }
    open();
    for (int done = 1; done < args_.tiles; ++done) {
      step();
      if (Tile::kFp8Values && done % kTilesPerFlush == 0) flush();
    }
    start_values();
    await_mmas<0>();
    end_values();
    if (group_ == 0) await_turn();
    store();
  }

 private:
  using RawScores = Sums<std::conditional_t<Tile::kInt8Scores, int32_t, float>, kKeyTile>;
  using Scores = Sums<float, kKeyTile>;

  __device__ static int key_class() { return threadIdx.x % 4; }
  __device__ static int query(int h) {
    return blockIdx.x * Tile::kQueries + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * h;
  }
  /// Where a thread's `i`th value of row `h` lies in `Sums`.
  __device__ static constexpr int place(int h, int i) { return i / 2 * 4 + 2 * h + i % 2; }

  __device__ void await_turn() const {
    if (Tile::kTurns > 0) sync_named(1 + group_, 2 * kWarpgroupSize);
  }
  __device__ void pass_turn() const {
    if (Tile::kTurns > 0) arrive_named(group_ == Tile::kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupSize);
  }

  __device__ __forceinline__ void open() {
    RawScores raw;
    await_turn();
    start_scores(raw);
    pass_turn();
    await_mmas<0>();
    Scores scores = end_scores(raw);
    const int valid = args_.keys - (args_.tiles - 1) * kKeyTile - 2 * key_class();
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = i / 4 * 8 + i % 2 < valid ? scores[i] : -INFINITY;
    exponentiate(raw, scores);
    pack_weights(scores);
  }

  /// Adds the values of one tile and weighs the keys of the next.
  __device__ __forceinline__ void step() {
    RawScores raw;
    if (Tile::kTurns < 3) await_turn();
    if constexpr (Tile::kOverlaps) {
      start_scores(raw);
      start_values();
      pass_turn();
      await_mmas<1>();
    } else {
      start_values();
      if (Tile::kTurns == 1) pass_turn();
      await_mmas<0>();
      end_values();
      start_scores(raw);
      if (Tile::kTurns == 2) pass_turn();
      await_mmas<0>();
    }
    Scores scores = end_scores(raw);
    exponentiate(raw, scores);
    if constexpr (Tile::kOverlaps) {
      scores.pin();
      await_mmas<0>();
      end_values();
    }
    pack_weights(scores);
    rescale();
  }

  __device__ __forceinline__ void start_scores(RawScores& raw) {
    const uint64_t q = describe(shared_.q[0].pieces[64 * group_]);
    const uint64_t k = describe(shared_.k[k_cursor_.stage]);
    shared_.k_ring.await(k_cursor_);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < Tile::kQkBoxes * kStepsPerBox; ++step) {
      const int box = step / kStepsPerBox, byte = step % kStepsPerBox * 32;
      const uint64_t a = advance(q, box * sizeof shared_.q[0] + byte),
                     b = advance(k, box * sizeof(Box<kKeyTile>) + byte);
      if constexpr (Tile::kQInRegisters) {
        mma_int8(raw, q_[step], b, step > 0);
      } else if constexpr (Tile::kInt8Scores) {
        mma_int8(raw, a, b, step > 0);
      } else {
        mma_bf16(raw, a, b, step > 0);
      }
    }
    commit_mmas();
    if (Tile::kFp8Values) class_scale_ = shared_.k_scales[k_cursor_.stage][key_class()].x;
  }

  /// Scores that `scale(h)` turns into logits.
  __device__ __forceinline__ Scores end_scores(RawScores& raw) {
    raw.pin();
    Scores scores;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = static_cast<float>(raw[i]);
    if constexpr (Tile::kInt8Scores && !Tile::kFp8Values) {
#pragma unroll
      for (int run = 0; run < kKeyTile / 16; ++run) {
        const float4 four = shared_.k_scales[k_cursor_.stage][4 * run + key_class()];
        const float key_scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[place(i / 4, 4 * run + i % 4)] *= key_scales[i % 4];
      }
    }
    if (Tile::kInt8Scores) __syncwarp();
    shared_.k_ring.release(k_cursor_.stage);
    k_cursor_.advance();
    return scores;
  }

  __device__ float scale(int h) const {
    return Tile::kFp8Values ? row_scales_[h] * device_grow_amax(1e-18F, class_scale_) : row_scales_[h];
  }

  /// The largest of a thread's scores in row `h`. With K's mean removed a row's largest logit is not negative, so the
  /// 8-bit modes may start from 0. Floats then order as integers do, and Hopper compares three integers at once.
  __device__ __forceinline__ float top_score(const RawScores& raw, const Scores& scores, int h) const {
    if constexpr (Tile::kInt8Scores) {
      const auto bits = [&](int i) {
        return Tile::kFp8Values ? raw[place(h, i)] : __float_as_int(scores[place(h, i)]);
      };
      int tops[2] = {};
#pragma unroll
      for (int i = 0; i < scores.kSize / 2; i += 2)
        tops[i / 2 % 2] = __vimax3_s32(tops[i / 2 % 2], bits(i), bits(i + 1));
      return Tile::kFp8Values ? static_cast<float>(max(tops[0], tops[1])) : __int_as_float(max(tops[0], tops[1]));
    } else {
      float tops[] = {scores[place(h, 0)], scores[place(h, 1)]};
#pragma unroll
      for (int i = 2; i < scores.kSize / 2; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[place(h, i)]);
      return fmaxf(tops[0], tops[1]);
    }
  }

  __device__ __forceinline__ void exponentiate(const RawScores& raw, Scores& scores) {
    constexpr float kLog2Peak = Tile::kFp8Values ? 8.807354922F : 0;  // the largest weight is 448 in E4M3
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float raised = fmaxf(largest_[h], reduce_lanes<Max>(top_score(raw, scores, h) * scale(h), 4));
      earlier_[h] = fast_exp2(largest_[h] - raised);
      largest_[h] = raised;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float factor = scale(h), offset = kLog2Peak - largest_[h];
      totals_[h] *= earlier_[h];
#pragma unroll
      for (int i = 0; i < scores.kSize / 2; ++i)
        totals_[h] += scores[place(h, i)] = fast_exp2(fmaf(scores[place(h, i)], factor, offset));
    }
  }

  __device__ __forceinline__ void pack_weights(const Scores& p) {
#pragma unroll
    for (int i = 0; i < Tile::kValueSteps * 4; ++i) {
      const int at = i / 2 * 8 + i % 2 * 2;
      weights_[i / 4][i % 4] = Tile::kFp8Values
                                   ? pack_e4m3(p[at % 64], p[(at + 1) % 64], p[(at + 4) % 64], p[(at + 5) % 64])
                                   : pack_bf16(p[2 * i], p[2 * i + 1]);
    }
  }

  /// Late in a long row the largest logit seldom changes, so most tiles skip this.
  __device__ __forceinline__ void rescale() {
    if (__all_sync(0xFFFFFFFFU, earlier_[0] == 1 && earlier_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < sums_.kSize; ++i) sums_[i] *= earlier_[i / 2 % 2];
#pragma unroll
    for (int h = 0; h < 2; ++h) since_flush_[h] *= earlier_[h];
  }

  __device__ __forceinline__ void start_values() {
    const uint64_t v = describe(shared_.v[v_cursor_.stage], Tile::kFp8Values ? 16 : sizeof(Box<kKeyTile>));
    shared_.v_ring.await(v_cursor_);
    sums_.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < Tile::kValueSteps; ++step) {
      if constexpr (Tile::kFp8Values) {
        mma_e4m3(sums_, weights_[step], advance(v, step * 32), true);
      } else {
        mma_bf16_transposed(sums_, weights_[step], advance(v, step * 16 * kBoxBytes), true);
      }
    }
    commit_mmas();
  }

  __device__ __forceinline__ void end_values() {
    sums_.pin();
    shared_.v_ring.release(v_cursor_.stage);
    v_cursor_.advance();
  }

  __device__ __forceinline__ float4 with_flushed(int j) const {
    const float4 kept = shared_.flushed[j][threadIdx.x];
    return make_float4(fmaf(kept.x, since_flush_[0], sums_[4 * j]), fmaf(kept.y, since_flush_[0], sums_[4 * j + 1]),
                       fmaf(kept.z, since_flush_[1], sums_[4 * j + 2]),
                       fmaf(kept.w, since_flush_[1], sums_[4 * j + 3]));
  }

  __device__ __forceinline__ void flush() {
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) shared_.flushed[j][threadIdx.x] = with_flushed(j);
    sums_ = {};
    since_flush_[0] = since_flush_[1] = 1;
  }

  __device__ __forceinline__ void store() const {
    const float inverses[] = {1 / reduce_lanes<Sum>(totals_[0], 4), 1 / reduce_lanes<Sum>(totals_[1], 4)};
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) {
      const int channel = 8 * j + 2 * key_class();
      float4 sum = make_float4(sums_[4 * j], sums_[4 * j + 1], sums_[4 * j + 2], sums_[4 * j + 3]);
      float2 mean{};
      if constexpr (Tile::kFp8Values) {
        const int col = blockIdx.y / args_.heads_per_key * kHeadDim + channel;
        const float2 amax = *reinterpret_cast<const float2*>(args_.v_amax + col);
        const float even = E4m3Scale(amax.x).scale, odd = E4m3Scale(amax.y).scale;
        mean = *reinterpret_cast<const float2*>(args_.v_means + col);
        sum = with_flushed(j);
        sum = make_float4(sum.x * even, sum.y * odd, sum.z * even, sum.w * odd);
      }
      const uint32_t pairs[] = {pack_bf16(fmaf(sum.x, inverses[0], mean.x), fmaf(sum.y, inverses[0], mean.y)),
                                pack_bf16(fmaf(sum.z, inverses[1], mean.x), fmaf(sum.w, inverses[1], mean.y))};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (query(h) < args_.queries)
          *args_.out.at<uint32_t>(query(h), (blockIdx.y * kHeadDim + channel) / 2) = pairs[h];
      }
    }
  }

  const AttentionArgs& args_;
  SharedStorage<Tile>& shared_;
  const int group_;
  Cursor<Tile::kStages> k_cursor_, v_cursor_;
  Sums<float, kHeadDim> sums_{};
  uint32_t weights_[Tile::kValueSteps][4];
  uint32_t q_[kStepsPerBox][4];
  float row_scales_[2];
  float class_scale_;
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};
  float earlier_[2];               ///< what the last tile's larger logits did to all earlier weights
  float since_flush_[2] = {1, 1};  ///< the same, over the tiles since the last flush
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) attend_in_tiles(const __grid_constant__ AttentionArgs args) {
  static_assert(sizeof(SharedStorage<Tile>) <= kMostSharedBytes);
  auto& shared = shared_storage<SharedStorage<Tile>>();
  if (threadIdx.x == 0) {
    shared.k_ring.init(4 * Tile::kGroups);
    shared.v_ring.init(4 * Tile::kGroups);
    shared.q_filled.init(1);
  }
  publish_barriers();
  await_earlier_kernels();
  const int group = warpgroup_index();
  if (group == Tile::kGroups) {
    give_up_registers<Tile::kGroups == 3 ? 32 : 24>();
    if (threadIdx.x % kWarpgroupSize == 0) load_tiles(args, shared);
    __syncwarp();
  } else {
    claim_registers<Tile::kGroups == 3 ? 160 : 240>();
    Attender<Tile>(args, shared, group).run();
  }
  // A block must outlive its twin's last arrival at its barriers.
  sync_cluster();
}

template <class Tile>
void launch_tiles(Context& ctx, const Heads& heads, const AttentionOperands& operands, const Tensor& out) {
  const auto map = [](const HeadMatrix& matrix, int box_rows) {
    return OperandMap{make_tensor_map(matrix.values, box_rows), static_cast<int>(matrix.head_rows),
                      static_cast<int>(matrix.head_bytes)};
  };
  const AttentionArgs args{map(operands.q, Tile::kQueries),
                           map(operands.k, kKeyTile / Tile::kCluster),
                           map(operands.v, kKeyTile / Tile::kCluster),
                           out,
                           operands.q_scales.data<float>(),
                           operands.k_scales.data<float>(),
                           operands.v_means.data<float>(),
                           operands.v_amax.data<float>(),
                           static_cast<int>(heads.q.rows()),
                           static_cast<int>(heads.k.rows()),
                           static_cast<int>(ceil_div(heads.k.rows(), kKeyTile)),
                           static_cast<int>(heads.query_heads() / heads.key_heads()),
                           log2_score_scale(kHeadDim)};
  launch(ctx, attend_in_tiles<Tile>,
         {.blocks_x = round_up(ceil_div(args.queries, Tile::kQueries), Tile::kCluster),
          .blocks_y = heads.query_heads(),
          .threads = Tile::kThreads,
          .shared_bytes = sizeof(SharedStorage<Tile>),
          .cluster_x = Tile::kCluster},
         args);
}

template <AttentionMode kMode>
void launch_variant(Context& ctx, const Heads& heads, const AttentionOperands& operands, const Tensor& out) {  // TUNING
  const char* forced = std::getenv("HB_ATT");
  constexpr bool kInt8 = kMode != AttentionMode::exact;
  switch (forced ? std::atoi(forced) : 0) {
    case 0:
      return launch_tiles<Tiling<kMode, 3, false, 0>>(ctx, heads, operands, out);
    case 1:
      return launch_tiles<Tiling<kMode, 3, false, 1>>(ctx, heads, operands, out);
    case 2:
      return launch_tiles<Tiling<kMode, 3, false, 2>>(ctx, heads, operands, out);
    case 3:
      return launch_tiles<Tiling<kMode, 2, true, 1, 2, kInt8>>(ctx, heads, operands, out);
    case 4:
      return launch_tiles<Tiling<kMode, 3, false, 1, 1>>(ctx, heads, operands, out);
    case 5:
      return launch_tiles<Tiling<kMode, 2, true, 0, 2, kInt8>>(ctx, heads, operands, out);
  }
}

}  // namespace

void attend(Context& ctx, const Heads& heads, const AttentionOperands& operands, AttentionMode mode,
            const Tensor& out) {
  switch (mode) {
    case AttentionMode::exact:
      ctx.note_use("sm90.attention_exact");
      return launch_variant<AttentionMode::exact>(ctx, heads, operands, out);
    case AttentionMode::int8:
      ctx.note_use("sm90.attention_int8");
      return launch_variant<AttentionMode::int8>(ctx, heads, operands, out);
    case AttentionMode::int8_fp8:
      ctx.note_use("sm90.attention_int8_fp8");
      return launch_variant<AttentionMode::int8_fp8>(ctx, heads, operands, out);
  }
}

}  // namespace halfbyte::kernels::sm90
