// The grouped GEMM of FP4 experts with bf16 rows. A block takes one piece, and streams some tiles of its expert's
// matrix through a ring in shared memory, beside the gathered rows of x. The weight is the tensor core's wide operand
// and is decoded in registers.
//
// With few pairs for each expert, as in decoding, reading the weights is the bound: a block takes one tile, and its
// warps split the columns. With many, each warp takes a tile of its own, and decodes it once for up to 64 pairs.
#include "kernels/experts.h"
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/experts.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/fp4_decoder.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/gpu/sm80/strips.h"

namespace halfbyte::kernels {
namespace {

constexpr int kGroupRows = 8;                             // rows of x in one MMA
constexpr int kWordsPerStep = kTileCols / kCodesPerWord;  // a step is `kTileCols` columns
constexpr int kWarpSteps = 2;                             // that a warp takes of a stage

template <int kTilesOfBlock, int kSplitsOfBlock, int kGroupsOfPass, int kRingStages, int kBlocksResident>
struct Plan {
  static constexpr int kTiles = kTilesOfBlock;
  static constexpr int kSplits = kSplitsOfBlock;
  static constexpr int kGroups = kGroupsOfPass;
  static constexpr int kStages = kRingStages;
  static constexpr int kResident = kBlocksResident;
  static constexpr int kThreads = kTiles * kSplits * kWarpSize;
  static constexpr int kSteps = kSplits * kWarpSteps;
  static constexpr int kRows = kGroups * kGroupRows;
  static_assert(kSplits == 1 || (kTiles == 1 && kGroups == 1), "split sums meet in a buffer of one tile and group");
};

using FewPairs = Plan<1, 4, 1, 3, 8>;
using ManyPairs = Plan<8, 1, 8, 4, 2>;

template <class Plan>
struct Stage {
  uint4 codes[Plan::kTiles][Plan::kSteps][kWarpSize];
  uint4 x[Plan::kSteps][Plan::kRows][kWordsPerStep];
  uint32_t scales[Plan::kTiles][Plan::kSteps * kTileCols / kNvfp4Block][kTileRows / 4];
};

template <class Plan>
struct SharedStorage {
  union {
    Stage<Plan> ring[Plan::kStages];
    float warp_sums[Plan::kSplits][kGroupRows][kTileRows];
  };
};

// Both the copy's order and the decoder's then touch each bank once.
__device__ int swizzled(int column_word, int row_quad) { return column_word * 8 + (row_quad ^ 2 * column_word); }

/// A thread's share of the copies that fill the ring. What lies past the last column becomes zeros. Rows of x past the
/// last pair keep whatever they held, which reaches only their own sums.
template <class Plan, Format kFormat>
class Loader {
 public:
  __device__ Loader(const ExpertGemmView& gemm, const MatrixView& w, const int32_t* pairs, int count)
      : steps_left_(static_cast<int>(w.padded_cols / kTileCols)) {
    const int warp = threadIdx.x / kWarpSize;
    const int64_t tile = min(int64_t{blockIdx.x} * Plan::kTiles + warp / Plan::kSplits, (w.rows - 1) / kTileRows);
    const int64_t first_step = tile * steps_left_ + own_step();
    codes_ = static_cast<const uint4*>(w.codes) + first_step * kWarpSize + lane();
    scales_ = static_cast<const uint4*>(w.block_scales) + first_step * kScaleCopies + lane();
    cols_left_ = static_cast<int>(w.cols) - x_word() * kCodesPerWord;
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      x_[i] =
          x_row(i) < count
              ? reinterpret_cast<const uint4*>(gemm.x.at<uint16_t>(pairs[x_row(i)] / gemm.pairs_per_row, 0)) + x_word()
              : nullptr;
    }
  }

  __device__ void start_next(Stage<Plan>& stage) {
    const int tile = threadIdx.x / kWarpSize / Plan::kSplits;
#pragma unroll
    for (int i = 0; i < kWarpSteps; ++i) {
      copy_async(&stage.codes[tile][own_step() + i][swizzled(lane() / 8, lane() % 8)], codes_ + i * kWarpSize,
                 own_step() + i < steps_left_);
    }
    if (lane() < kWarpSteps * kScaleCopies) {
      copy_async(reinterpret_cast<uint4*>(stage.scales[tile]) + own_step() * kScaleCopies + lane(), scales_,
                 own_step() + lane() / kScaleCopies < steps_left_);
    }
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      if (x_[i] == nullptr) continue;
      copy_async(&stage.x[x_word() / kWordsPerStep][x_row(i)][x_word() % kWordsPerStep], x_[i], cols_left_ > 0);
      x_[i] += kRowWords;
    }
    commit_copies();
    codes_ += Plan::kSteps * kWarpSize;
    scales_ += Plan::kSteps * kScaleCopies;
    steps_left_ -= Plan::kSteps;
    cols_left_ -= Plan::kSteps * kTileCols;
  }

  /// The first of this warp's steps in a stage.
  __device__ static int own_step() { return threadIdx.x / kWarpSize % Plan::kSplits * kWarpSteps; }

 private:
  static constexpr int kScaleCopies = kTileCols / Decoder<kFormat>::kBlock * kTileRows / 16;  // for a step
  static constexpr int kRowWords = Plan::kSteps * kWordsPerStep;
  static constexpr int kRowCopies = Plan::kRows * kRowWords / Plan::kThreads;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int x_word() { return threadIdx.x % kRowWords; }
  __device__ static int x_row(int copy) { return (copy * Plan::kThreads + threadIdx.x) / kRowWords; }

  const uint4* codes_;
  const uint4* scales_;
  const uint4* x_[kRowCopies];
  int steps_left_, cols_left_;
};

/// One warp's tile. With g = lane / 4 and t = lane % 4, a thread decodes rows 4g to 4g + 3 at columns 8t to 8t + 7 of
/// each step, and holds their sums with rows 2t and 2t + 1 of each group of x.
template <class Plan, Format kFormat, bool kRoundsToE4m3>
class TileGemm {
 public:
  using Decode = Decoder<kFormat>;

  __device__ TileGemm(const MatrixView& w, int count) : count_(count) {
#pragma unroll
    for (int r = 0; r < 4 && kRoundsToE4m3; ++r) {
      const float unit = w.e4m3_units[min(first_output() + r, w.rows - 1)];
      smallest_normals_[r] = __float2bfloat162_rn(unit * (0x1p-6F / Decode::kFactor));
    }
  }

  __device__ static int64_t first_output() {
    return (int64_t{blockIdx.x} * Plan::kTiles + tile()) * kTileRows + lane() / 4 * 4;
  }

  __device__ void multiply(const Stage<Plan>& stage, int step) {
    uint32_t weights[2][2][4];
    decode(stage, step, weights);
#pragma unroll
    for (int group = 0; group < Plan::kGroups; ++group) {
      if (group > 0 && group % 2 == 0 && group * kGroupRows >= count_) break;
      // Codes decode in pairs of columns j and j + 4, so x is paired likewise.
      const uint4 x = stage.x[step][group * kGroupRows + lane() / 4][lane() % 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_bf16(sums_[half][group], weights[half][0], __byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632));
        mma_bf16(sums_[half][group], weights[half][1], __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632));
      }
    }
  }

  /// Calls `use(row of x, r, sum)` for the outputs `first_output() + r`.
  template <class Use>
  __device__ void for_each_sum(const Use& use) const {
#pragma unroll
    for (int i = 0; i < Plan::kGroups * 8; ++i) {
      const int group = i / 8, odd = i / 4 % 2, r = i % 4;
      use(group * kGroupRows + lane() % 4 * 2 + odd, r, sums_[r / 2][group][r % 2 * 2 + odd] * Decode::kFactor);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int tile() { return threadIdx.x / kWarpSize / Plan::kSplits; }

  __device__ void decode(const Stage<Plan>& stage, int step, uint32_t (&weights)[2][2][4]) const {
    const uint4 four = stage.codes[tile()][step][swizzled(lane() % 4, lane() / 4)];
    const uint32_t words[] = {four.x, four.y, four.z, four.w};
    const uint32_t scale_bytes =
        stage.scales[tile()][(step * kTileCols + lane() % 4 * kCodesPerWord) / Decode::kBlock][lane() / 4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Pair both = Decode::scales(scale_bytes, r / 2);
      const Pair scale = r % 2 == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const Pair decoded = Decode::weights(spread_e2m1_pair(words[r], pair), scale);
        weights[r / 2][pair / 2][pair % 2 * 2 + r % 2] =
            as_bits(kRoundsToE4m3 ? round_to_e4m3(decoded, smallest_normals_[r]) : decoded);
      }
    }
  }

  int count_;
  Pair smallest_normals_[4];
  float sums_[2][Plan::kGroups][4] = {};
};

template <class Plan, class Gemm>
__device__ void store_sums(const ExpertGemmView& gemm, const MatrixView& w, const int32_t* pairs, int count,
                           const Gemm& tile, SharedStorage<Plan>& shared) {
  if constexpr (Plan::kSplits == 1) {
    tile.for_each_sum([&](int row, int r, float sum) {
      if (row < count && tile.first_output() + r < w.rows) gemm.store(w, pairs[row], tile.first_output() + r, sum);
    });
  } else {
    tile.for_each_sum([&](int row, int r, float sum) {
      shared.warp_sums[threadIdx.x / kWarpSize][row][threadIdx.x % kWarpSize / 4 * 4 + r] = sum;
    });
    __syncthreads();
    const int64_t output = int64_t{blockIdx.x} * kTileRows + threadIdx.x % kTileRows;
    for (int row = threadIdx.x / kTileRows; row < count && output < w.rows; row += Plan::kThreads / kTileRows) {
      float sum = 0;
#pragma unroll
      for (int split = 0; split < Plan::kSplits; ++split) sum += shared.warp_sums[split][row][threadIdx.x % kTileRows];
      gemm.store(w, pairs[row], output, sum);
    }
    __syncthreads();
  }
}

template <class Plan, Format kFormat, bool kRoundsToE4m3>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kResident)
    multiply_experts(const __grid_constant__ ExpertGemmView gemm) {
  auto& shared = shared_storage<SharedStorage<Plan>>();
  await_earlier_kernels();
  const ExpertPiece piece = gemm.pieces[blockIdx.y];
  const MatrixView w = gemm.matrix(piece);
  if (w.codes == nullptr) return;
  const auto stages = static_cast<int>(ceil_div(w.padded_cols, Plan::kSteps * kTileCols));
  for (int first = 0; first < piece.count; first += Plan::kRows) {
    const int32_t* pairs = gemm.pairs + piece.first + first;
    const int count = min(Plan::kRows, piece.count - first);
    Loader<Plan, kFormat> loader(gemm, w, pairs, count);
#pragma unroll
    for (int ahead = 0; ahead < Plan::kStages - 1; ++ahead) loader.start_next(shared.ring[ahead]);
    TileGemm<Plan, kFormat, kRoundsToE4m3> tile(w, count);
    for (int stage = 0; stage < stages; ++stage) {
      await_copies<Plan::kStages - 2>();
      __syncthreads();
      loader.start_next(shared.ring[(stage + Plan::kStages - 1) % Plan::kStages]);
#pragma unroll
      for (int step = 0; step < kWarpSteps; ++step)
        tile.multiply(shared.ring[stage % Plan::kStages], loader.own_step() + step);
    }
    await_copies<0>();
    __syncthreads();
    store_sums(gemm, w, pairs, count, tile, shared);
  }
}

template <class Plan>
void launch_plan(Context& ctx, const ExpertGemm& gemm, const DenseOperand& wide) {
  const ExpertMatrices& w = gemm.w;
  const bool rounds = gemm.x.recipe == Recipe::e4m3_token;
  const auto kernel =
      w.format == Format::nvfp4
          ? (rounds ? multiply_experts<Plan, Format::nvfp4, true> : multiply_experts<Plan, Format::nvfp4, false>)
          : (rounds ? multiply_experts<Plan, Format::mxfp4, true> : multiply_experts<Plan, Format::mxfp4, false>);
  launch(ctx, kernel,
         {ceil_div(w.rows, Plan::kTiles * kTileRows), gemm.groups.pieces.rows(), w.parts, Plan::kThreads,
          sizeof(SharedStorage<Plan>)},
         ExpertGemmView(gemm, wide));
}

}  // namespace

void Sm80::expert_gemm(Context& ctx, const ExpertGemm& gemm) const {
  const auto& [x, groups, w, out] = gemm;
  const bool has_few = sm80::has_few_pairs(out.rows(), w.experts());
  const bool is_wide = x.recipe == Recipe::wide && x.dtype == DType::bf16;
  if (is_wide && ((has_few && out.rows() <= sm80::kMostStripPairs) || !is_fp4(w.format)) &&
      sm80::try_strip_experts(ctx, gemm))
    return;
  if (!is_fp4(w.format) || x.dtype != DType::bf16 || x.recipe == Recipe::int8_block)
    return Generic::expert_gemm(ctx, gemm);
  ctx.note_use("sm80.expert_product");
  DenseOperand wide = generic::widen(ctx, x, 0, x.rows, DType::bf16);
  wide.values = aligned(ctx, wide.values);
  if (has_few) return launch_plan<FewPairs>(ctx, gemm, wide);
  launch_plan<ManyPairs>(ctx, gemm, wide);
}

}  // namespace halfbyte::kernels
