// Unmasked attention with 8-bit operands on `mma.sync`. On an H100 the tensor cores are busy 56% of the time.
//
// Each warp holds 32 queries in two slabs, so that a fragment of V feeds two MMAs. Keys load while values are summed,
// and values while keys are scored. Two blocks share a multiprocessor, so one's softmax can run under the other's
// GEMMs. Tiles go from the last to the first, so only the opening one needs a mask.
#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/shared_tile.cuh"
#include "kernels/gpu/sm80/softmax.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kChannels = kQuantizedHeadDim;
constexpr int kSlabs = 2;
constexpr int kThreads = 128;
constexpr int kQueries = kThreads / kWarpSize * kSlabs * 16;
static_assert(kQueries == kKeyTile, "the queries are padded to whole blocks");

/// Rows of 128 bytes, which `SharedTile` counts in pairs. 32 bytes of them are one step of an 8-bit MMA.
template <int kRows>
using ByteTile = SharedTile<kRows, 64>;
constexpr int kPairsPerStep = 16;

struct AttentionArgs {
  Rows q, k, v, out;
  const float *q_scales, *k_scales;
  ValueScales v_scales;
  int queries, keys, padded_queries, padded_keys, heads_per_key;
  float score_scale;

  __device__ int key_head() const { return blockIdx.y / heads_per_key; }
};

/// The block's int8 queries and a tile of int8 keys, from which each warp takes its scores.
template <int kKeys>
struct Scorer {
  ByteTile<kQueries> q;
  ByteTile<kKeys> k;
  float4 k_scales[kKeys / 4];

  __device__ __forceinline__ void start_keys(const AttentionArgs& args, int first_key) {
    const int first = args.key_head() * args.padded_keys + first_key;
    if (threadIdx.x < kKeys / 4) copy_async(&k_scales[threadIdx.x], args.k_scales + first + 4 * threadIdx.x, true);
    k.start_whole_copy(args.k, first);
  }

  /// Of `kCount` slabs from `first_slab` on.
  template <int kCount>
  __device__ __forceinline__ void score(int first_slab, Sums<float, kKeys> (&scores)[kCount]) {
    const int first_query = (threadIdx.x / kWarpSize * kSlabs + first_slab) * 16;
    constexpr int kSteps = 4;
    uint32_t queries[kCount][kSteps][4];
    Sums<int32_t, kKeys> raw[kCount] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kKeys / 16; ++i) {
      const int run = i / kSteps, step = i % kSteps;  // a run is 16 keys
      uint32_t keys[4];
#pragma unroll
      for (int slab = 0; slab < kCount && run == 0; ++slab)
        q.load_a(queries[slab][step], first_query + slab * 16, step * kPairsPerStep);
      k.load_b(keys, run * 16, step * kPairsPerStep);
#pragma unroll
      for (int slab = 0; slab < kCount; ++slab) {
        mma_int8(raw[slab].eight(2 * run), queries[slab][step], keys[0], keys[1]);
        mma_int8(raw[slab].eight(2 * run + 1), queries[slab][step], keys[2], keys[3]);
      }
      if (step < kSteps - 1) continue;
      const float4 loaded = k_scales[4 * run + threadIdx.x % 4];
      const float four[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int j = 0; j < 8 * kCount; ++j) {
        const int index = place(j / 4 % 2, 4 * run + j % 4);
        scores[j / 8][index] = static_cast<float>(raw[j / 8][index]) * four[j % 4];
      }
    }
  }
};

/// `int8`: weights and values in bf16. The scores of both slabs fit the registers for 64 keys.
struct Bf16Values {
  using Range = Bf16Range;
  static constexpr int kKeys = 64;
  using Tile = SharedTile<kKeys, kChannels>;

  RunningSums<Range> slabs[kSlabs];
  Sums<float, kKeys> scores[kSlabs];

  template <bool kIsRagged>
  __device__ __forceinline__ static void start_values(const AttentionArgs& args, Tile& v, int first_key) {
    if (kIsRagged) return v.start_copy(args.v, first_key, args.keys, args.key_head() * kChannels);
    v.start_whole_copy(args.v, first_key, args.key_head() * kChannels);
  }

  template <bool kIsRagged>
  __device__ __forceinline__ void score(Scorer<kKeys>& scorer, int keys, int /*tiles_done*/) {
    scorer.score(0, scores);
#pragma unroll
    for (int slab = 0; slab < kSlabs && kIsRagged; ++slab) keep_first_keys(scores[slab], keys);
  }

  __device__ __forceinline__ void add_values(Tile& v) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].make_room_for<true>(scores[slab]);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t weights[kSlabs][4], values[4];
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i)
        weights[i / 4][i % 4] = slabs[i / 4].packed_weights(scores[i / 4], 4 * step + i % 4);
#pragma unroll
      for (int run = 0; run < kChannels / 16; ++run) {
        v.load_b_transposed(values, step * 16, run * 16);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma_bf16(slabs[slab].sums.eight(2 * run), weights[slab], values[0], values[1]);
          mma_bf16(slabs[slab].sums.eight(2 * run + 1), weights[slab], values[2], values[3]);
        }
      }
    }
  }

  __device__ __forceinline__ float total(int slab, int h) const { return reduce_lanes<Sum>(slabs[slab].totals[h], 4); }
  __device__ static float2 factor_and_term(const AttentionArgs& /*args*/, int /*channel*/) { return {1, 0}; }
};

/// `int8-fp8`: weights and values in E4M3. The recipe sets an offset for 128 keys, whose scores fit the registers for
/// one slab at a time. The sums leave the tensor core's short accumulator after every tile.
struct E4m3Values {
  using Range = E4m3Range;
  static constexpr int kKeys = kKeyTile;
  static constexpr int kSteps = kKeys / 32;
  using Tile = ByteTile<kChannels>;

  RunningSums<Range> slabs[kSlabs];
  uint32_t weights[kSlabs][kSteps][4];

  template <bool kIsRagged>
  __device__ __forceinline__ static void start_values(const AttentionArgs& args, Tile& v, int first_key) {
    v.start_whole_copy(args.v, args.key_head() * args.padded_keys + first_key);
  }

  template <bool kIsRagged>
  __device__ __forceinline__ void score(Scorer<kKeys>& scorer, int keys, int tiles_done) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Sums<float, kKeys> scores[1];
      scorer.score(slab, scores);
      if (kIsRagged) keep_first_keys(scores[0], keys);
      slabs[slab].make_room_for<true>(scores[0], tiles_done % kTilesPerWindow == 0);
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) weights[slab][i / 4][i % 4] = slabs[slab].e4m3_weights(scores[0], i);
    }
  }

  __device__ __forceinline__ void add_values(Tile& v) {
#pragma unroll
    for (int run = 0; run < kChannels / 16; ++run) {
      Sums<float, 16> parts[kSlabs] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t values[4];
        v.load_b(values, run * 16, step * kPairsPerStep);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma_e4m3(parts[slab].eight(0), weights[slab][step], values[0], values[1]);
          mma_e4m3(parts[slab].eight(1), weights[slab][step], values[2], values[3]);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * kSlabs; ++i) slabs[i / 8].sums[8 * run + i % 8] += parts[i / 8][i % 8];
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float totals[4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) mma_e4m3(totals, weights[slab][step], kFourE4m3Ones, kFourE4m3Ones);
#pragma unroll
      for (int h = 0; h < 2; ++h) slabs[slab].totals[h] += totals[place(h, 0)];
    }
  }

  __device__ __forceinline__ float total(int slab, int h) const { return slabs[slab].totals[h]; }
  __device__ static float2 factor_and_term(const AttentionArgs& args, int channel) {
    return args.v_scales.at(args.key_head() * kChannels + channel, args.keys);
  }
};

template <class Values>
struct SharedStorage {
  typename Values::Tile v;
  Scorer<Values::kKeys> scorer;
};

/// A thread's four rows are h = `line` % 2 of slab `line` / 2.
__device__ int query_of(int line) {
  return blockIdx.x * kQueries + threadIdx.x / kWarpSize * kSlabs * 16 + line * 8 + threadIdx.x % kWarpSize / 4;
}

template <bool kIsRagged, class Values>
__device__ __forceinline__ void add_tile(const AttentionArgs& args, SharedStorage<Values>& shared, Values& warp,
                                         int first_key, int tiles_done) {
  await_copies<0>();
  __syncthreads();
  Values::template start_values<kIsRagged>(args, shared.v, first_key);
  warp.template score<kIsRagged>(shared.scorer, args.keys - first_key, tiles_done);
  await_copies<0>();
  __syncthreads();
  if (first_key > 0) shared.scorer.start_keys(args, first_key - Values::kKeys);
  warp.add_values(shared.v);
}

template <class Values>
__device__ __forceinline__ void store(const AttentionArgs& args, const Values& warp) {
  float inverse_totals[2 * kSlabs];
#pragma unroll
  for (int line = 0; line < 2 * kSlabs; ++line) inverse_totals[line] = 1 / warp.total(line / 2, line % 2);
#pragma unroll
  for (int i = 0; i < kChannels / 4; i += 2) {
    const int channel = 4 * i + threadIdx.x % 4 * 2;
    const float2 restore[] = {Values::factor_and_term(args, channel), Values::factor_and_term(args, channel + 1)};
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line) {
      const auto output = [&](int e) {
        return fmaf(warp.slabs[line / 2].sums[place(line % 2, i + e)] * inverse_totals[line], restore[e].x,
                    restore[e].y);
      };
      if (query_of(line) < args.queries)
        *args.out.at<uint32_t>(query_of(line), (blockIdx.y * kChannels + channel) / 2) =
            pack_bf16(output(0), output(1));
    }
  }
}

template <class Values>
__global__ void __launch_bounds__(kThreads, 2) attend_quantized(const __grid_constant__ AttentionArgs args) {
  static_assert(2 * (sizeof(SharedStorage<Values>) + 1024) <= 100 * 1024,
                "two blocks, and the kilobyte that each costs, must fit a consumer GPU's multiprocessor");
  auto& shared = shared_storage<SharedStorage<Values>>();
  await_earlier_kernels();
  const int first_of_head = blockIdx.y * args.padded_queries;
  int first_key = (args.keys - 1) / Values::kKeys * Values::kKeys;
  shared.scorer.q.start_whole_copy(args.q, first_of_head + blockIdx.x * kQueries);
  shared.scorer.start_keys(args, first_key);
  Values warp;
#pragma unroll
  for (int line = 0; line < 2 * kSlabs; ++line) {
    warp.slabs[line / 2].scales[line % 2] = Values::Range::from_doublings(
        quantized_row_scale(args.q_scales[first_of_head + query_of(line)], args.score_scale));
  }
  add_tile<true>(args, shared, warp, first_key, 0);
  for (int done = 1; first_key > 0; ++done) add_tile<false>(args, shared, warp, first_key -= Values::kKeys, done);
  store(args, warp);
}

template <class Values>
void launch_tiles(Context& ctx, const AttentionArgs& args, int64_t heads) {
  launch(ctx, attend_quantized<Values>,
         {.blocks_x = ceil_div(args.queries, kQueries),
          .blocks_y = heads,
          .threads = kThreads,
          .shared_bytes = sizeof(SharedStorage<Values>)},
         args);
}

}  // namespace

bool attends_in_e4m3(Context& ctx) {
  return compiled_capability(ctx, reinterpret_cast<const void*>(attend_quantized<E4m3Values>)) >= 89;
}

void attend(Context& ctx, const Heads& heads, const AttentionOperands& operands, AttentionMode mode,
            const Tensor& out) {
  const AttentionArgs args{operands.q.values,
                           operands.k.values,
                           operands.v.values,
                           out,
                           operands.q_scales.data<float>(),
                           operands.k_scales.data<float>(),
                           ValueScales(operands),
                           static_cast<int>(heads.q.rows()),
                           static_cast<int>(heads.k.rows()),
                           static_cast<int>(operands.q.head_rows),
                           static_cast<int>(operands.k.head_rows),
                           static_cast<int>(heads.query_heads() / heads.key_heads()),
                           log2_score_scale(kChannels)};
  if (mode == AttentionMode::int8) {
    ctx.note_use("sm80.attention_int8");
    return launch_tiles<Bf16Values>(ctx, args, heads.query_heads());
  }
  ctx.note_use("sm80.attention_int8_fp8");
  launch_tiles<E4m3Values>(ctx, args, heads.query_heads());
}

}  // namespace halfbyte::kernels::sm80
