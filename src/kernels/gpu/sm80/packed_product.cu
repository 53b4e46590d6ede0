// A product of a few rows with packed FP4 weights, bound by reading them once.
//
// The weight is the tensor core's wide operand, and is decoded in registers at about 2.5 instructions a value.
// A block takes two tiles, 64 outputs. Its four warps split the columns, each streaming its share through a ring of
// its own with no block-wide barrier. On Hopper a cluster of blocks splits them further, so that a narrow layer still
// fills the card, and the first loads start while the previous kernel is ending.
#include <cooperative_groups.h>

#include <algorithm>
#include <cstdlib>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTiles = 2;
constexpr int kSteps = 2;  // of `kTileCols` columns, in a stage
constexpr int kStageCols = kSteps * kTileCols;
constexpr int kStages = 3;
constexpr int kGroupRows = 8;  // rows of x in one MMA
constexpr int kMostSplits = 8;

struct Stage {
  uint4 codes[kTiles][kSteps][kWarpSize];
  uint32_t scales[kTiles][kStageCols / kNvfp4Block][kTileRows / 4];
};

/// A sum is a pair: the same row of both tiles.
template <int kGroups>
struct SharedStorage {
  static constexpr int kSums = kGroups * kGroupRows * kTileRows;
  union {
    Stage rings[kWarps][kStages];
    float2 warp_sums[kWarps][kSums];
  };
  float2 inbox[kSums];  ///< each block's part of the sums that this block finishes
};

struct PackedArgs {
  Rows x;
  MatrixView w;
  int splits;
  EpilogueView epilogue;
};

using Pair = __nv_bfloat162;

__device__ __forceinline__ Pair as_pair(uint32_t bits) { return *reinterpret_cast<const Pair*>(&bits); }
__device__ __forceinline__ uint32_t as_bits(Pair pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ __forceinline__ Pair power_of_two(int exponent) { return as_pair((exponent + 127) * 0x00800080U); }

/// Decoding gives the unscaled weight over `kFactor`, exactly.
template <Format kFormat>
struct Decoder;

template <>
struct Decoder<Format::nvfp4> {
  static constexpr int kBlock = kNvfp4Block;
  static constexpr float kFactor = 0x1p7F;

  /// Bytes 2 * `half` and the next, times 2^119: the most that leaves 448 finite.
  __device__ static Pair scales(uint32_t bytes, int half) {
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "r"(half == 0 ? 0x9180 : 0xB3A2));
    return __hmul2(__hmul2(as_pair(extended << 4 & 0x87F087F0U), power_of_two(120)), power_of_two(119));
  }
  __device__ static Pair weights(uint32_t spread, Pair scale) { return __hmul2(as_pair(spread), scale); }
};

template <>
struct Decoder<Format::mxfp4> {
  static constexpr int kBlock = kMxBlock;
  static constexpr float kFactor = 1;

  __device__ static Pair scales(uint32_t bytes, int half) {
    constexpr uint32_t kScaleOfByteZero = 0x00400040;
    return __hmax2(as_pair(__byte_perm(bytes, 0, half == 0 ? 0x4140 : 0x4342) << 7), as_pair(kScaleOfByteZero));
  }
  __device__ static Pair weights(uint32_t spread, Pair scale) {
    return __hmul2(__hmul2(as_pair(spread), power_of_two(126)), scale);
  }
};

/// Rounds to E4M3's four significant bits, with subnormals below `smallest_normal`: adding 24 times a value's leading
/// power of two pushes the other bits out of a bf16.
__device__ __forceinline__ Pair round_to_e4m3(Pair value, Pair smallest_normal) {
  const Pair leading = __hmax2(as_pair(as_bits(value) & 0x7F807F80U), smallest_normal);
  return __hfma2(leading, as_pair(0xC1C0C1C0U), __hfma2(leading, as_pair(0x41C041C0U), value));
}

/// One warp's share of a block's product. With g = lane / 4 and t = lane % 4, a thread decodes rows 4g to 4g + 3 of
/// each tile at columns 8t to 8t + 7 of each step, and loads the same columns of row g of each group of x.
template <Format kFormat, int kGroups, bool kRoundsToE4m3>
class WarpProduct {
 public:
  using Decode = Decoder<kFormat>;

  __device__ WarpProduct(const PackedArgs& args, const int (&tiles)[kTiles], int share, int shares, Stage* ring)
      : args_(args),
        ring_(ring),
        lane_(threadIdx.x % kWarpSize),
        steps_(static_cast<int>(args.w.padded_cols / kTileCols)) {
    const int stages = (steps_ + kSteps - 1) / kSteps;
    begin_ = stages * share / shares;
    end_ = stages * (share + 1) / shares;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      codes_[i] = static_cast<const uint4*>(args.w.codes) + int64_t{tiles[i]} * steps_ * kWarpSize + lane_;
#pragma unroll
      for (int r = 0; r < 4 && kRoundsToE4m3; ++r) {
        const float unit = args.w.e4m3_units[min(int64_t{tiles[i]} * kTileRows + lane_ / 4 * 4 + r, args.w.rows - 1)];
        smallest_normals_[i][r] = __float2bfloat162_rn(unit * (0x1p-6F / Decode::kFactor));
      }
    }
    const int scale_tile = lane_ / kScaleCopies % kTiles == 0 ? tiles[0] : tiles[1];
    scales_ = static_cast<const uint4*>(args.w.block_scales) + int64_t{scale_tile} * steps_ * (kScaleCopies / kSteps) +
              lane_ % kScaleCopies;
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) start_copy(begin_ + ahead, ring_[ahead]);
  }

  __device__ void run() {
    Inputs next = load_inputs(begin_);
    int slot = 0;
    for (int stage = begin_; stage < end_; ++stage) {
      const Inputs inputs = next;
      await_copies<kStages - 2>();
      __syncwarp();
      start_copy(stage + kStages - 1, ring_[slot == 0 ? kStages - 1 : slot - 1]);
      next = load_inputs(stage + 1);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) multiply_step(ring_[slot], step, inputs);
      slot = slot == kStages - 1 ? 0 : slot + 1;
    }
    await_copies<0>();
  }

  /// In the order [row of x][row in tile].
  __device__ void store_sums(float2* target) const {
#pragma unroll
    for (int i = 0; i < kGroups * 4; ++i) {
      const int group = i / 4, half = i / 2 % 2, odd = i % 2;
      const auto& first = sums_[0][half][group];
      const auto& second = sums_[1][half][group];
      float2* pairs = target + (group * kGroupRows + lane_ % 4 * 2 + odd) * kTileRows + lane_ / 4 * 4 + half * 2;
      *reinterpret_cast<float4*>(pairs) = make_float4(first[odd], second[odd], first[2 + odd], second[2 + odd]);
    }
  }

 private:
  static constexpr int kScaleCopies = kStageCols / Decode::kBlock * kTileRows / 16;  // for one tile's stage

  struct Inputs {
    uint4 columns[kSteps][kGroups];
  };

  // Both the copy's order and the decoder's then touch each bank once.
  __device__ static int swizzled(int column_word, int row_quad) {
    return column_word * 8 + (row_quad ^ 2 * column_word);
  }

  __device__ void start_copy(int stage, Stage& target) const {
    if (stage < end_) {
#pragma unroll
      for (int i = 0; i < kTiles * kSteps; ++i) {
        const int step = stage * kSteps + i % kSteps;
        copy_async(&target.codes[i / kSteps][i % kSteps][swizzled(lane_ / 8, lane_ % 8)],
                   codes_[i / kSteps] + step * kWarpSize, step < steps_);
      }
      if (lane_ < kTiles * kScaleCopies) {
        const int part = lane_ % kScaleCopies;
        copy_async(reinterpret_cast<uint4*>(target.scales[lane_ / kScaleCopies]) + part, scales_ + stage * kScaleCopies,
                   stage * kSteps + part / (kScaleCopies / kSteps) < steps_);
      }
    }
    commit_copies();
  }

  __device__ Inputs load_inputs(int stage) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kSteps * kGroups; ++i) {
      const int row = (blockIdx.y * kGroups + i % kGroups) * kGroupRows + lane_ / 4;
      const int col = stage * kStageCols + i / kGroups * kTileCols + lane_ % 4 * kCodesPerWord;
      const bool is_inside = row < static_cast<int>(args_.epilogue.out_rows) && col < static_cast<int>(args_.w.cols);
      inputs.columns[i / kGroups][i % kGroups] =
          is_inside ? *reinterpret_cast<const uint4*>(args_.x.at<uint16_t>(row, col)) : uint4{};
    }
    return inputs;
  }

  __device__ void multiply_step(const Stage& stage, int step, const Inputs& inputs) {
    // Codes decode in pairs of columns j and j + 4, so x is paired likewise.
    uint32_t x[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4& in = inputs.columns[step][group];
      x[group][0] = __byte_perm(in.x, in.z, 0x5410), x[group][1] = __byte_perm(in.x, in.z, 0x7632);
      x[group][2] = __byte_perm(in.y, in.w, 0x5410), x[group][3] = __byte_perm(in.y, in.w, 0x7632);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 four = stage.codes[tile][step][swizzled(lane_ % 4, lane_ / 4)];
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
      const uint32_t scale_bytes =
          stage.scales[tile][(step * kTileCols + lane_ % 4 * kCodesPerWord) / Decode::kBlock][lane_ / 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Pair both = Decode::scales(scale_bytes, half);
        const Pair scales[] = {__low2bfloat162(both), __high2bfloat162(both)};
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
          uint32_t weights[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int row = 2 * half + i % 2;
            const Pair decoded = Decode::weights(spread_e2m1_pair(words[row], pair + i / 2), scales[i % 2]);
            weights[i] = as_bits(kRoundsToE4m3 ? round_to_e4m3(decoded, smallest_normals_[tile][row]) : decoded);
          }
#pragma unroll
          for (int group = 0; group < kGroups; ++group)
            mma_bf16(sums_[tile][half][group], weights, x[group][pair], x[group][pair + 1]);
        }
      }
    }
  }

  const PackedArgs& args_;
  Stage* ring_;
  int lane_, steps_, begin_, end_;
  const uint4* codes_[kTiles];
  const uint4* scales_;
  Pair smallest_normals_[kTiles][4];
  float sums_[kTiles][2][kGroups][4] = {};
};

__device__ __forceinline__ float2 add(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }

/// Sends each of the block's sums to the inbox of the block that finishes it: sum i goes to block i % splits.
template <class Storage>
__device__ void exchange_sums(Storage& shared, int sums, int split, int splits) {
#if __CUDA_ARCH__ >= 900
  auto cluster = cooperative_groups::this_cluster();
  if (splits > 1) cluster.barrier_wait();
#endif
  for (int i = threadIdx.x; i < sums; i += kThreads) {
    float2 sum = shared.warp_sums[0][i];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum = add(sum, shared.warp_sums[warp][i]);
    float2* slot = &shared.inbox[i - i % splits + split];
#if __CUDA_ARCH__ >= 900
    if (splits > 1) slot = cluster.map_shared_rank(slot, i % splits);
#endif
    *slot = sum;
  }
#if __CUDA_ARCH__ >= 900
  if (splits > 1) return cluster.sync();
#endif
  __syncthreads();
}

template <Format kFormat, int kGroups, bool kRoundsToE4m3>
__global__ void __launch_bounds__(kThreads, kGroups > 2 ? 3 : 5)
    multiply_packed(const __grid_constant__ PackedArgs args) {
  __shared__ SharedStorage<kGroups> shared;
  const EpilogueView& epilogue = args.epilogue;
  const int split = blockIdx.x % args.splits;
  const int pair = blockIdx.x / args.splits;
  // The second tile lies half the matrix after the first, where SwiGLU finds its value.
  const int last_tile = static_cast<int>(args.w.rows - 1) / kTileRows;
  const int second_tile = pair + gridDim.x / args.splits;
  const int tiles[] = {pair, min(second_tile, last_tile)};
  const int warp = threadIdx.x / kWarpSize;
  WarpProduct<kFormat, kGroups, kRoundsToE4m3> product(args, tiles, split * kWarps + warp, args.splits * kWarps,
                                                       shared.rings[warp]);
#if __CUDA_ARCH__ >= 900
  // No block may write to another's inbox before that block has started.
  if (args.splits > 1) cooperative_groups::this_cluster().barrier_arrive();
#endif
  await_earlier_kernels();
  product.run();
  __syncthreads();
  product.store_sums(shared.warp_sums[warp]);
  __syncthreads();

  const int first_row = blockIdx.y * kGroups * kGroupRows;
  const int sums = min(kGroups * kGroupRows, static_cast<int>(epilogue.out_rows) - first_row) * kTileRows;
  exchange_sums(shared, sums, split, args.splits);
  for (int first = threadIdx.x * args.splits; first < sums; first += kThreads * args.splits) {
    float2 sum = shared.inbox[first];
    for (int other = 1; other < args.splits; ++other) sum = add(sum, shared.inbox[first + other]);
    const int m = first_row + (first + split) / kTileRows;
    const int n[] = {pair * kTileRows + (first + split) % kTileRows,
                     second_tile * kTileRows + (first + split) % kTileRows};
    const auto output = [&](int index, float value) {
      return n[index] < args.w.rows
                 ? epilogue.output(m, n[index], value * Decoder<kFormat>::kFactor, epilogue.branch(m, n[index]))
                 : 0;
    };
    const float y[] = {output(0, sum.x), output(1, sum.y)};
    if (n[0] < epilogue.out_cols) epilogue.store(m, n[0], epilogue.swiglu ? swiglu(y[0], y[1], epilogue.out) : y[0]);
    if (n[1] < epilogue.out_cols) epilogue.store(m, n[1], y[1]);
  }
}

using Kernel = void (*)(PackedArgs);

template <Format kFormat, bool kRoundsToE4m3>
Kernel kernel_for(int groups) {
  if (groups == 1) return multiply_packed<kFormat, 1, kRoundsToE4m3>;
  return groups == 2 ? multiply_packed<kFormat, 2, kRoundsToE4m3> : multiply_packed<kFormat, 4, kRoundsToE4m3>;
}

/// The most splits that keep all blocks resident at once and leave each warp a few stages. It does not depend on the
/// rows, so a row's result does not depend on its batch.
int choose_splits(int64_t pairs, int64_t cols, int multiprocessors) {
  if (const char* forced = std::getenv("HB_SPLITS")) return std::atoi(forced);  // TUNING
  constexpr int kBlocksPerMultiprocessor = 5;
  int splits = 1;
  while (splits < kMostSplits && pairs * splits * 2 <= multiprocessors * kBlocksPerMultiprocessor &&
         cols >= splits * 2 * kWarps * 2 * kStageCols)
    splits *= 2;
  return splits;
}

}  // namespace

void sm80::packed_product(Context& ctx, const Product& product) {
  const auto& [x, w, epilogue, out] = product;
  ctx.note_use("sm80.packed_product");
  const int groups = x.rows <= kGroupRows ? 1 : x.rows <= 2 * kGroupRows ? 2 : 4;
  const bool is_e4m3 = x.recipe == Recipe::e4m3_token;
  const Kernel kernel =
      w.format == Format::nvfp4
          ? (is_e4m3 ? kernel_for<Format::nvfp4, true>(groups) : kernel_for<Format::nvfp4, false>(groups))
          : (is_e4m3 ? kernel_for<Format::mxfp4, true>(groups) : kernel_for<Format::mxfp4, false>(groups));
  const DenseOperand wide = generic::widen(ctx, x, 0, x.rows, DType::bf16);
  const Tensor rows = aligned(ctx, wide.values);
  const int64_t pairs = ceil_div(w.rows, kTiles * kTileRows);
  const int splits = has_hopper_code(ctx, reinterpret_cast<const void*>(kernel))
                         ? choose_splits(pairs, w.cols, ctx.card().multiprocessors)
                         : 1;
  launch(ctx, kernel,
         {.blocks_x = pairs * splits,
          .blocks_y = ceil_div(x.rows, groups * kGroupRows),
          .threads = kThreads,
          .cluster_x = splits},
         PackedArgs{rows, w.view(), splits, {wide.scales, w.global_scales, epilogue, out}});
}

}  // namespace halfbyte::kernels
