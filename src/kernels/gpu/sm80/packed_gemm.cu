// A GEMM of a few rows with packed FP4 weights, bound by reading them once.
//
// The weight is the tensor core's wide operand, and is decoded in registers at about 2.5 instructions a value.
// A block takes two tiles, 64 outputs. Its four warps split the columns, each streaming its share through a ring of
// its own with no block-wide barrier. On Hopper a cluster of blocks splits them further, so that a narrow layer still
// fills the GPU, and the first loads start while the previous kernel is ending.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/cluster_reduce.cuh"
#include "kernels/gpu/sm80/fp4_decoder.cuh"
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
  ClusterReduce<kSums + kMostSplits> reduce;  ///< each block's part of the sums that this block finishes
  float w_scales[kTiles][kTileRows];
};

struct PackedArgs {
  Rows x;
  MatrixView w;
  int splits;
  int split_reciprocal;  ///< 2^16 / splits, rounded up
  EpilogueView epilogue;
};

/// One warp's share of a block's GEMM. With g = lane / 4 and t = lane % 4, a thread decodes rows 4g to 4g + 3 of
/// each tile at columns 8t to 8t + 7 of each step, and loads the same columns of row g of each group of x.
template <Format kFormat, int kGroups, bool kRoundsToE4m3>
class WarpGemm {
 public:
  using Decode = Decoder<kFormat>;

  __device__ WarpGemm(const PackedArgs& args, const int (&tiles)[kTiles], int share, int shares, Stage* ring)
      : ring_(ring), lane_(threadIdx.x % kWarpSize) {
    const auto steps = static_cast<int>(args.w.padded_cols / kTileCols);
    const int stages = (steps + kSteps - 1) / kSteps;
    const int first_step = stages * share / shares * kSteps;
    steps_left_ = steps_to_copy_ = min(steps, stages * (share + 1) / shares * kSteps) - first_step;
    const int first_col = first_step * kTileCols + lane_ % 4 * kCodesPerWord;
    cols_to_load_ = min(static_cast<int>(args.w.cols), (first_step + steps_left_) * kTileCols) - first_col;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int row = (blockIdx.y * kGroups + group) * kGroupRows + lane_ / 4;
      x_[group] = reinterpret_cast<const uint4*>(
          args.x.at<uint16_t>(min(row, static_cast<int>(args.epilogue.out_rows) - 1), first_col));
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      codes_[i] =
          static_cast<const uint4*>(args.w.codes) + (int64_t{tiles[i]} * steps + first_step) * kWarpSize + lane_;
#pragma unroll
      for (int r = 0; r < 4 && kRoundsToE4m3; ++r) {
        const float unit = args.w.e4m3_units[min(int64_t{tiles[i]} * kTileRows + lane_ / 4 * 4 + r, args.w.rows - 1)];
        smallest_normals_[i][r] = __float2bfloat162_rn(unit * (0x1p-6F / Decode::kFactor));
      }
    }
    const int scale_tile = lane_ / kScaleCopies % kTiles == 0 ? tiles[0] : tiles[1];
    scales_ = static_cast<const uint4*>(args.w.block_scales) +
              (int64_t{scale_tile} * steps + first_step) * (kScaleCopies / kSteps) + lane_ % kScaleCopies;
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) start_next_copy(ring_[ahead]);
  }

  __device__ void run() {
    Inputs next = load_next_inputs();
    while (steps_left_ > 0) {
#pragma unroll
      for (int slot = 0; slot < kStages; ++slot) {
        if (steps_left_ <= 0) break;
        const Inputs inputs = paired(next);
        await_copies<kStages - 2>();
        __syncwarp();
        start_next_copy(ring_[(slot + kStages - 1) % kStages]);
        next = load_next_inputs();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) multiply_step(ring_[slot], step, inputs);
        steps_left_ -= kSteps;
      }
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

  // A step past the end of the share becomes zeros.
  __device__ void start_next_copy(Stage& target) {
#pragma unroll
    for (int i = 0; i < kTiles * kSteps; ++i) {
      const int tile = i / kSteps, step = i % kSteps;
      copy_async(&target.codes[tile][step][swizzled(lane_ / 8, lane_ % 8)], codes_[tile] + step * kWarpSize,
                 step < steps_to_copy_);
    }
    const int part = lane_ % kScaleCopies;
    if (lane_ < kTiles * kScaleCopies) {
      copy_async(reinterpret_cast<uint4*>(target.scales[lane_ / kScaleCopies]) + part, scales_,
                 part / (kScaleCopies / kSteps) < steps_to_copy_);
    }
    commit_copies();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) codes_[tile] += kSteps * kWarpSize;
    scales_ += kScaleCopies;
    steps_to_copy_ -= kSteps;
  }

  __device__ Inputs load_next_inputs() {
    constexpr int kLoadsPerStep = kTileCols / kCodesPerWord;
    Inputs inputs;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        inputs.columns[step][group] = step * kTileCols < cols_to_load_ ? x_[group][step * kLoadsPerStep] : uint4{};
      x_[group] += kSteps * kLoadsPerStep;
    }
    cols_to_load_ -= kStageCols;
    return inputs;
  }

  // Codes decode in pairs of columns j and j + 4, so x is paired likewise.
  __device__ static Inputs paired(Inputs inputs) {
#pragma unroll
    for (int i = 0; i < kSteps * kGroups; ++i) {
      uint4& x = inputs.columns[i / kGroups][i % kGroups];
      x = make_uint4(__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
                     __byte_perm(x.y, x.w, 0x7632));
    }
    return inputs;
  }

  __device__ void multiply_step(const Stage& stage, int step, const Inputs& inputs) {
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
          for (int group = 0; group < kGroups; ++group) {
            const uint4& x = inputs.columns[step][group];
            mma_bf16(sums_[tile][half][group], weights, pair == 0 ? x.x : x.z, pair == 0 ? x.y : x.w);
          }
        }
      }
    }
  }

  Stage* ring_;
  int lane_, steps_left_, steps_to_copy_, cols_to_load_;
  const uint4* x_[kGroups];
  const uint4* codes_[kTiles];
  const uint4* scales_;
  Pair smallest_normals_[kTiles][4];
  float sums_[kTiles][2][kGroups][4] = {};
};

__device__ __forceinline__ float2 add(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }

/// What a block takes. Sum i of a cluster is finished by its block i % splits.
struct Share {
  int split, first_row, sums;
  int tiles[kTiles];  ///< the second lies half the matrix after the first, where SwiGLU finds its value

  __device__ Share(const PackedArgs& args, int most_rows)
      : split(blockIdx.x % args.splits), first_row(blockIdx.y * most_rows) {
    sums = min(most_rows, static_cast<int>(args.epilogue.out_rows) - first_row) * kTileRows;
    tiles[0] = blockIdx.x / args.splits;
    tiles[1] = tiles[0] + static_cast<int>(ceil_div(args.w.rows, kTiles * kTileRows));
  }
};

template <class Storage>
__device__ void exchange_sums(const PackedArgs& args, const Share& share, Storage& shared) {
  shared.reduce.await_all_open(args.splits);
  for (int i = threadIdx.x; i < share.sums; i += kThreads) {
    float2 sum = shared.warp_sums[0][i];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum = add(sum, shared.warp_sums[warp][i]);
    const int first = (i * args.split_reciprocal >> 16) * args.splits;
    shared.reduce.send(args.splits, i - first, first + share.split, sum);
  }
  shared.reduce.await_values(args.splits);
}

template <class Storage>
__device__ void finish_sums(const PackedArgs& args, const Share& share, const Storage& shared, float factor) {
  const EpilogueView& epilogue = args.epilogue;
  for (int first = threadIdx.x * args.splits; first + share.split < share.sums; first += kThreads * args.splits) {
    float2 sum{};
#pragma unroll
    for (int other = 0; other < kMostSplits; ++other) {
      if (other < args.splits) sum = add(sum, shared.reduce.slots[first + other]);
    }
    const int m = share.first_row + (first + share.split) / kTileRows;
    const int row = (first + share.split) % kTileRows;
    const int n[] = {share.tiles[0] * kTileRows + row, share.tiles[1] * kTileRows + row};
    const auto output = [&](int tile, float value) {
      if (n[tile] >= args.w.rows) return 0.0F;
      return epilogue.scaled_output(m, n[tile], value * factor * shared.w_scales[tile][row], epilogue.lora(m, n[tile]));
    };
    const float y[] = {output(0, sum.x), output(1, sum.y)};
    if (n[0] < epilogue.out_cols) epilogue.store(m, n[0], epilogue.swiglu ? swiglu(y[0], y[1], epilogue.out) : y[0]);
    if (n[1] < epilogue.out_cols) epilogue.store(m, n[1], y[1]);
  }
}

/// `kResident` blocks fit a multiprocessor.
template <Format kFormat, int kGroups, bool kRoundsToE4m3, int kResident>
__global__ void __launch_bounds__(kThreads, kResident) multiply_packed(const __grid_constant__ PackedArgs args) {
  __shared__ SharedStorage<kGroups> shared;
  const Share share(args, kGroups * kGroupRows);
  const int warp = threadIdx.x / kWarpSize;
  const int last_row = static_cast<int>(args.w.rows) - 1;
  shared.reduce.open(args.splits,
                     ((share.sums - share.split + args.splits - 1) * args.split_reciprocal >> 16) * args.splits);
  WarpGemm<kFormat, kGroups, kRoundsToE4m3> gemm(args, {share.tiles[0], min(share.tiles[1], last_row / kTileRows)},
                                                 share.split * kWarps + warp, args.splits * kWarps, shared.rings[warp]);
  if (warp < kTiles) {
    const int row = threadIdx.x % kTileRows;
    shared.w_scales[warp][row] =
        args.w.global_scales[min((warp == 0 ? share.tiles[0] : share.tiles[1]) * kTileRows + row, last_row)];
  }
  await_earlier_kernels();
  gemm.run();
  __syncthreads();
  gemm.store_sums(shared.warp_sums[warp]);
  __syncthreads();
  exchange_sums(args, share, shared);
  finish_sums(args, share, shared, Decoder<kFormat>::kFactor);
}

struct Variant {
  void (*kernel)(PackedArgs);
  int groups;
  int resident;
};

template <Format kFormat, bool kRoundsToE4m3>
Variant choose_variant(int64_t rows, int64_t pairs, int multiprocessors) {
  if (rows <= kGroupRows) return {multiply_packed<kFormat, 1, kRoundsToE4m3, 5>, 1, 5};
  if (rows > 2 * kGroupRows) return {multiply_packed<kFormat, 4, kRoundsToE4m3, 3>, 4, 3};
  // With fewer registers a block waits longer for x. That pays only where it saves a second wave of blocks.
  if (pairs > 4 * multiprocessors && pairs <= 5 * multiprocessors)
    return {multiply_packed<kFormat, 2, kRoundsToE4m3, 5>, 2, 5};
  return {multiply_packed<kFormat, 2, kRoundsToE4m3, 4>, 2, 4};
}

/// The most splits that keep all blocks resident at once and leave each warp a few stages.
int choose_splits(int64_t blocks, int64_t cols, int resident_blocks) {
  // Whole clusters leave gaps: an H100 holds about 87% as many blocks in them.
  const int64_t fitting = resident_blocks * 87 / 100 / blocks;
  return static_cast<int>(std::clamp<int64_t>(std::min(fitting, cols / (kWarps * 2 * kStageCols)), 1, kMostSplits));
}

}  // namespace

void sm80::packed_gemm(Context& ctx, const Gemm& gemm) {
  const auto& [x, w, epilogue, out] = gemm;
  ctx.note_use("sm80.packed_product");
  const bool is_e4m3 = x.recipe == Recipe::e4m3_token;
  const auto choose = w.format == Format::nvfp4
                          ? (is_e4m3 ? choose_variant<Format::nvfp4, true> : choose_variant<Format::nvfp4, false>)
                          : (is_e4m3 ? choose_variant<Format::mxfp4, true> : choose_variant<Format::mxfp4, false>);
  const int multiprocessors = ctx.gpu().multiprocessors;
  const int64_t pairs = ceil_div(w.rows, kTiles * kTileRows);
  const Variant variant = choose(x.rows, pairs, multiprocessors);
  const int64_t passes = ceil_div(x.rows, variant.groups * kGroupRows);
  const bool has_clusters = has_hopper_code(ctx, reinterpret_cast<const void*>(variant.kernel));
  const int splits = has_clusters ? choose_splits(pairs * passes, w.cols, variant.resident * multiprocessors) : 1;
  const DenseOperand wide = generic::widen(ctx, x, 0, x.rows, DType::bf16);
  const Tensor rows = aligned(ctx, wide.values);
  launch(ctx, variant.kernel,
         {.blocks_x = pairs * splits, .blocks_y = passes, .threads = kThreads, .cluster_x = splits},
         PackedArgs{rows,
                    w.view(),
                    splits,
                    static_cast<int>(ceil_div(1 << 16, splits)),
                    {wide.scales, w.global_scales, epilogue, out}});
}

}  // namespace halfbyte::kernels
