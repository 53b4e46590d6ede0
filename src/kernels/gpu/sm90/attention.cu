// Unmasked attention on heads of 128, in bf16 or with 8-bit operands, and on heads of 64 in bf16 or f16. The GPU's
// power limit binds it, so every instruction spent on a score costs time even where the GEMMs hide it.
//
// A loading warp streams tiles of 128 keys and values, shared across a cluster. Each of three maths warpgroups holds
// 64 queries; they take turns at the tensor cores, so that one's softmax runs under the others' GEMMs. Tiles go
// from the last to the first, so only the opening one needs a mask. In bf16 the grid's third axis counts sequences,
// whose rows follow one another.
#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/softmax.cuh"
#include "kernels/vae.h"

namespace halfbyte::kernels::sm90 {
namespace {

using sm80::AttentionOperands;

constexpr int kCluster = 2;
constexpr int kGroups = 3;
constexpr int kMathsThreads = kGroups * kWarpgroupSize;
constexpr int kQueries = 64 * kGroups;

template <AttentionMode kMode, int kHeadChannels = kHeadDim, DType kHalves = DType::bf16>
struct Tiling {
  static constexpr DType kType = kHalves;
  static constexpr int kChannels = kHeadChannels;
  static constexpr bool kInt8Scores = kMode != AttentionMode::exact;
  static constexpr bool kFp8Values = kMode == AttentionMode::int8_fp8;
  static constexpr int kQkBoxes = kChannels * (kInt8Scores ? 1 : 2) / kBoxBytes;
  static constexpr int kValueBoxes = kChannels * (kFp8Values ? 1 : 2) / kBoxBytes;
  static constexpr int kStages = kQkBoxes == 1 ? 3 : 2;
  using Softmax =
      std::conditional_t<kFp8Values, E4m3Softmax<kMathsThreads>, HalvesSoftmax<kInt8Scores, kChannels, kType>>;
};

template <class Tile>
struct SharedStorage {
  Box<kQueries> q[Tile::kQkBoxes];
  Box<kKeyTile> k[Tile::kStages][Tile::kQkBoxes];
  Box<kKeyTile> v[Tile::kStages][Tile::kValueBoxes];
  typename Tile::Softmax::Storage softmax;
  float4 k_scales[Tile::kStages][kKeyTile / 4];
  Ring<Tile::kStages, kCluster> ring;  ///< a stage is the keys of one tile and the values of the tile before
  Barrier q_filled;
};

struct OperandMap {
  CUtensorMap map;
  int head_rows, head_bytes, sequence_rows;

  __device__ int first_row(int head) const { return head * head_rows + blockIdx.z * sequence_rows; }
};

struct AttentionArgs {
  OperandMap q, k, v;
  Rows out;
  const float *q_scales, *k_scales;
  sm80::ValueScales v_scales;
  int queries, keys, tiles, heads_per_key;  ///< of one sequence
  float score_scale;
  float* log_sums;  ///< `AttentionOutput::log_sums`, if they are wanted
};

/// Each block of the cluster loads its share of the rows for all.
template <int kBoxes>
__device__ void load_tile(Box<kKeyTile> (&boxes)[kBoxes], const OperandMap& operand, int head, int tile,
                          Barrier& filled) {
  const int first = blockIdx.x % kCluster * (kKeyTile / kCluster);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    load_box<kCluster>(boxes[box].pieces[first], operand.map, head * operand.head_bytes + box * kBoxBytes,
                       operand.first_row(head) + tile * kKeyTile + first, filled);
  }
}

template <class Tile>
__device__ void load_tiles(const AttentionArgs& args, SharedStorage<Tile>& shared) {
  const int head = blockIdx.y;
  const int key_head = head / args.heads_per_key;
  shared.q_filled.arrive_expecting(sizeof shared.q);
  for (int box = 0; box < Tile::kQkBoxes; ++box) {
    load_box(&shared.q[box], args.q.map, head * args.q.head_bytes + box * kBoxBytes,
             args.q.first_row(head) + blockIdx.x * kQueries, shared.q_filled);
  }
  constexpr int kScaleBytes = Tile::kInt8Scores ? sizeof shared.k_scales[0] : 0;
  Cursor<Tile::kStages> cursor;
  for (int tile = args.tiles - 1; tile >= -1; --tile, cursor.advance()) {
    const bool has_keys = tile >= 0, has_values = tile + 1 < args.tiles;
    Barrier& filled = shared.ring.claim(
        cursor, (has_keys ? sizeof shared.k[0] + kScaleBytes : 0) + (has_values ? sizeof shared.v[0] : 0));
    if (has_values) load_tile(shared.v[cursor.stage], args.v, key_head, tile + 1, filled);
    if (has_keys) load_tile(shared.k[cursor.stage], args.k, key_head, tile, filled);
    if (has_keys && Tile::kInt8Scores)
      load_bytes(shared.k_scales[cursor.stage], args.k_scales + key_head * args.k.head_rows + tile * kKeyTile,
                 kScaleBytes, filled);
  }
}

/// A maths warpgroup.
template <class Tile>
class Attender {
 public:
  __device__ Attender(const AttentionArgs& args, SharedStorage<Tile>& shared, int group)
      : args_(args), shared_(shared), group_(group), softmax_(shared.softmax, row_scale(args, 0), row_scale(args, 1)) {}

  __device__ __forceinline__ void run() {
    if (group_ == kGroups - 1) pass_turn();
    shared_.q_filled.wait(0);
    Scores scores = open();
    for (int done = 1; done < args_.tiles; ++done) {
      add_values(scores);
      // The stored windows take many registers to join, so that comes before the next scores and outside the turn.
      const bool ends_window = Tile::Softmax::kHasWindows && done % kTilesPerWindow == 0;
      if (ends_window) {
        pass_turn();
        softmax_.end_window();
      }
      scores = score(!ends_window);
      softmax_.make_room_for(scores);
    }
    add_values(scores);
    pass_turn();
    if (group_ == 0) await_turn();
    softmax_.finish();
    store();
  }

 private:
  using RawScores = Sums<std::conditional_t<Tile::kInt8Scores, int32_t, float>, kKeyTile>;

  __device__ static int query(int h) {
    return blockIdx.x * kQueries + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * h;
  }

  /// What turns a score of row `h` into a base-2 logit.
  __device__ static float row_scale(const AttentionArgs& args, int h) {
    if (!Tile::kInt8Scores) return args.score_scale;
    const float q_scale = args.q_scales[blockIdx.y * args.q.head_rows + min(query(h), args.queries - 1)];
    return sm80::quantized_row_scale(q_scale, args.score_scale);
  }

  __device__ void await_turn() const { sync_named(1 + group_, 2 * kWarpgroupSize); }
  __device__ void pass_turn() const { arrive_named(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupSize); }

  __device__ __forceinline__ Scores open() {
    shared_.ring.await(cursor_);
    await_turn();
    Scores scores = score(true);
    sm80::keep_first_keys(scores, args_.keys - (args_.tiles - 1) * kKeyTile);
    softmax_.make_room_for(scores);
    return scores;
  }

  __device__ __forceinline__ void add_values(const Scores& scores) {
    softmax_.weigh(scores);
    shared_.ring.await(cursor_);
    await_turn();
    softmax_.start_values(shared_.v[cursor_.stage]);
    await_mmas<0>();
    softmax_.end_values();
  }

  __device__ __forceinline__ void start_scores(RawScores& raw) {
    const uint64_t q = describe(shared_.q[0].pieces[64 * group_]);
    const uint64_t k = describe(shared_.k[cursor_.stage]);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < Tile::kQkBoxes * kStepsPerBox; ++step) {
      const int box = step / kStepsPerBox, byte = step % kStepsPerBox * 32;
      const uint64_t a = advance(q, box * sizeof shared_.q[0] + byte),
                     b = advance(k, box * sizeof(Box<kKeyTile>) + byte);
      if constexpr (Tile::kInt8Scores) {
        mma_int8(raw, a, b, step > 0);
      } else {
        mma_halves<Tile::kType>(raw, a, b, step > 0);
      }
    }
    commit_mmas();
  }

  __device__ __forceinline__ Scores score(bool passes_turn) {
    RawScores raw;
    start_scores(raw);
    if (passes_turn) pass_turn();
    const float4* key_scales = &shared_.k_scales[cursor_.stage][threadIdx.x % 4];
    float4 next = Tile::kInt8Scores ? key_scales[0] : float4{};
    await_mmas<0>();
    raw.pin();
    Scores scores;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) scores[i] = static_cast<float>(raw[i]);
    if constexpr (Tile::kInt8Scores) {
#pragma unroll
      for (int run = 0; run < kKeyTile / 16; ++run) {
        const float four[] = {next.x, next.y, next.z, next.w};
        if (run + 1 < kKeyTile / 16) next = key_scales[4 * (run + 1)];
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[place(i / 4, 4 * run + i % 4)] *= four[i % 4];
      }
      shared_.ring.drained[cursor_.stage].arrive();  // every thread, as each has read the keys' scales
    }
    shared_.ring.release(cursor_.stage);
    cursor_.advance();
    return scores;
  }

  __device__ __forceinline__ void store() const {
    if constexpr (!Tile::kInt8Scores) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (args_.log_sums != nullptr && threadIdx.x % 4 == 0 && query(h) < args_.queries)
          args_.log_sums[blockIdx.y * args_.queries + query(h)] = softmax_.log2_sum(h) * std::numbers::ln2_v<float>;
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kChannels / 4; i += 2) {
      const int channel = 4 * i + threadIdx.x % 4 * 2;
      float2 restore[] = {{1, 0}, {1, 0}};
#pragma unroll
      for (int e = 0; e < 2 && Tile::kFp8Values; ++e)
        restore[e] = args_.v_scales.at(blockIdx.y / args_.heads_per_key * kHeadDim + channel + e, args_.keys);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint32_t pair = pack_halves<Tile::kType>(fmaf(softmax_.output(h, i), restore[0].x, restore[0].y),
                                                       fmaf(softmax_.output(h, i + 1), restore[1].x, restore[1].y));
        const int row = blockIdx.z * args_.queries + query(h);
        if (query(h) < args_.queries) *args_.out.at<uint32_t>(row, (blockIdx.y * Tile::kChannels + channel) / 2) = pair;
      }
    }
  }

  const AttentionArgs& args_;
  SharedStorage<Tile>& shared_;
  const int group_;
  Cursor<Tile::kStages> cursor_;
  typename Tile::Softmax softmax_;
};

template <class Tile>
__global__ void __launch_bounds__(kMathsThreads + kWarpgroupSize, 1)
    attend_in_tiles(const __grid_constant__ AttentionArgs args) {
  static_assert(sizeof(SharedStorage<Tile>) <= kMostSharedBytes);
  auto& shared = shared_storage<SharedStorage<Tile>>();
  if (threadIdx.x == 0) {
    // The ring counts each of these once for every block of the cluster.
    shared.ring.init(4 * kGroups + (Tile::kInt8Scores ? kMathsThreads / kCluster : 0));
    shared.q_filled.init(1);
  }
  shared.softmax.init();
  publish_barriers();
  await_earlier_kernels();
  const int group = warpgroup_index();
  if (group == kGroups) {
    give_up_registers<32>();
    if (threadIdx.x % kWarpgroupSize == 0) load_tiles(args, shared);
    __syncwarp();
  } else {
    claim_registers<160>();
    Attender<Tile>(args, shared, group).run();
  }
  // A block must outlive its peer's last arrival at its barriers.
  sync_cluster();
}

template <class Tile>
void launch_tiles(Context& ctx, const Heads& heads, const AttentionOperands& operands, const Tensor& out,
                  int64_t sequences = 1, const Tensor& log_sums = {}) {
  const auto map = [&](const sm80::HeadMatrix& matrix, int box_rows) {
    return OperandMap{make_tensor_map(matrix.values, box_rows), static_cast<int>(matrix.head_rows),
                      static_cast<int>(matrix.head_bytes), static_cast<int>(matrix.values.rows() / sequences)};
  };
  const AttentionArgs args{map(operands.q, kQueries),
                           map(operands.k, kKeyTile / kCluster),
                           map(operands.v, kKeyTile / kCluster),
                           out,
                           operands.q_scales.data<float>(),
                           operands.k_scales.data<float>(),
                           sm80::ValueScales(operands),
                           static_cast<int>(heads.q.rows() / sequences),
                           static_cast<int>(heads.k.rows() / sequences),
                           static_cast<int>(ceil_div(heads.k.rows() / sequences, kKeyTile)),
                           static_cast<int>(heads.query_heads() / heads.key_heads()),
                           log2_score_scale(Tile::kChannels),
                           log_sums.data<float>()};
  launch(ctx, attend_in_tiles<Tile>,
         {.blocks_x = round_up(ceil_div(args.queries, kQueries), kCluster),
          .blocks_y = heads.query_heads(),
          .blocks_z = sequences,
          .threads = kMathsThreads + kWarpgroupSize,
          .shared_bytes = sizeof(SharedStorage<Tile>),
          .cluster_x = kCluster},
         args);
}

AttentionOperands side_by_side(const Heads& heads) {
  const int64_t head_bytes = 2 * heads.head_dim;
  return {{heads.q, 0, head_bytes}, {heads.k, 0, head_bytes}, {heads.v, 0, head_bytes}};
}

}  // namespace

void attend_keeping(Context& ctx, const Heads& heads, const AttentionOutput& result) {
  ctx.note_use("sm90.attention_exact");
  launch_tiles<Tiling<AttentionMode::exact>>(ctx, heads, side_by_side(heads), result.out, 1, result.log_sums);
}

void attend(Context& ctx, const Heads& heads, const AttentionOperands& operands, AttentionMode mode,
            const Tensor& out) {
  if (mode == AttentionMode::int8) {
    ctx.note_use("sm90.attention_int8");
    return launch_tiles<Tiling<AttentionMode::int8>>(ctx, heads, operands, out);
  }
  ctx.note_use("sm90.attention_int8_fp8");
  launch_tiles<Tiling<AttentionMode::int8_fp8>>(ctx, heads, operands, out);
}

void attend_in_sequences(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out) {
  ctx.note_use("sm90.attention_exact");
  const AttentionOperands operands = side_by_side(heads);
  if (out.dtype() == DType::f16)
    return launch_tiles<Tiling<AttentionMode::exact, kF16HeadDim, DType::f16>>(ctx, heads, operands, out, sequences);
  if (heads.head_dim == kHeadDim)
    return launch_tiles<Tiling<AttentionMode::exact>>(ctx, heads, operands, out, sequences);
  launch_tiles<Tiling<AttentionMode::exact, kNarrowHeadDim>>(ctx, heads, operands, out, sequences);
}

}  // namespace halfbyte::kernels::sm90
