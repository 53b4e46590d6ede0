// A mixture of experts without tensor cores, for weights of any format.
#include "kernels/experts.h"
#include "kernels/gpu/generic/experts.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/runs.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kGroupThreads = 1024;
constexpr int kPieceStep = 32;  // of the widths that the grouped GEMM's MMAs have

struct RouteArgs {
  Rows logits;
  const float* bias;
  const int32_t* table;
  const int32_t* ids;
  int experts, count;
  float scale;
  int32_t* chosen;
  float* weights;
  Scoring scoring;
  bool renormalizes;
};

// Each lane keeps to its own entries of `ranks`.
__device__ int take_best(float* ranks, int experts) {
  float best = -INFINITY;
  int expert = 0;
  for (int i = threadIdx.x; i < experts; i += kWarpSize) {
    if (ranks[i] > best) best = ranks[i], expert = i;
  }
  const bool is_best = best == reduce_lanes<Max>(best);
  expert = static_cast<int>(-reduce_lanes<Max>(is_best ? -static_cast<float>(expert) : -INFINITY));
  if (expert % kWarpSize == threadIdx.x) ranks[expert] = -INFINITY;
  return expert;
}

// One warp takes a row.
__global__ void __launch_bounds__(kWarpSize) route_rows(const RouteArgs args) {
  __shared__ float ranks[kMostExperts];
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const float* logits = args.logits.at<float>(row, 0);
  int32_t* chosen = args.chosen + row * args.count;
  if (args.table != nullptr) {
    const int32_t* entry = args.table + (args.ids != nullptr ? args.ids[row] : row) * args.count;
    for (int i = threadIdx.x; i < args.count; i += kWarpSize) chosen[i] = entry[i];
  } else {
#pragma unroll 4
    for (int i = threadIdx.x; i < args.experts; i += kWarpSize)
      ranks[i] = expert_rank(args.scoring, logits[i], args.bias != nullptr ? args.bias[i] : 0);
    for (int i = 0; i < args.count; ++i) {
      const int expert = take_best(ranks, args.experts);
      if (i % kWarpSize == threadIdx.x) chosen[i] = expert;
    }
  }
  float largest = -INFINITY;
  if (args.scoring == Scoring::softmax) {
    for (int i = threadIdx.x; i < args.experts; i += kWarpSize) largest = fmaxf(largest, logits[i]);
    largest = reduce_lanes<Max>(largest);
  }
  float sum = 0;
  for (int i = threadIdx.x; i < args.count; i += kWarpSize)
    sum += ranks[i] = expert_score(args.scoring, logits[chosen[i]], largest);
  if (!args.renormalizes) {
    sum = 0;
    for (int i = threadIdx.x; i < args.experts; i += kWarpSize) sum += expert_score(args.scoring, logits[i], largest);
  }
  sum = reduce_lanes<Sum>(sum);
  for (int i = threadIdx.x; i < args.count; i += kWarpSize)
    args.weights[row * args.count + i] = expert_weight(ranks[i], sum, args.scale);
}

struct GroupArgs {
  const int32_t* chosen;
  int pair_count, experts, piece_count;
  int32_t* pairs;
  ExpertPiece* pieces;
};

// A counting sort in one block. Integer atomics hand out the places, so the order varies from run to run.
__global__ void __launch_bounds__(kGroupThreads) group_pairs(const GroupArgs args) {
  __shared__ int places[kMostExperts];
  __shared__ int pairs_placed, pieces_placed;
  for (int expert = threadIdx.x; expert < args.experts; expert += kGroupThreads) places[expert] = 0;
  if (threadIdx.x == 0) pairs_placed = pieces_placed = 0;
  await_earlier_kernels();
  __syncthreads();
  for (int pair = threadIdx.x; pair < args.pair_count; pair += kGroupThreads) atomicAdd(&places[args.chosen[pair]], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.experts; expert += kGroupThreads) {
    constexpr int kMost = ExpertPiece::kMostPairs;
    const int count = places[expert];
    if (count == 0) continue;
    const int first = places[expert] = atomicAdd(&pairs_placed, count);
    const int pieces = (count + kMost - 1) / kMost;
    ExpertPiece* piece = args.pieces + atomicAdd(&pieces_placed, pieces);
    // Decoding the weights costs a small piece nearly as much as a full one, so the pieces are about equal.
    for (int done = 0, left = pieces; left > 0; --left, done += piece++->count) {
      const int share = ((count - done - 1) / (left * kPieceStep) + 1) * kPieceStep;
      *piece = {expert, first + done, min(share, count - done)};
    }
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < args.pair_count; pair += kGroupThreads)
    args.pairs[atomicAdd(&places[args.chosen[pair]], 1)] = pair;
  for (int i = pieces_placed + threadIdx.x; i < args.piece_count; i += kGroupThreads) args.pieces[i] = {};
}

struct MultiplyArgs {
  ExpertGemmView gemm;
  bool has_chunks;
  bool rounds_to_e4m3;
};

constexpr int kPairsAtOnce = 4;

// A lane's part of the sums of weight row `output` with `rows` of x.
__device__ void add_chunks(const MultiplyArgs& args, const MatrixView& w, int64_t output,
                           const int (&rows)[kPairsAtOnce], int count, float (&sums)[kPairsAtOnce]) {
  for (int64_t col = threadIdx.x % kWarpSize * kChunk; col < w.cols; col += kWarpSize * kChunk) {
    Chunk weights = load_weight_chunk(w, output, col);
    if (args.rounds_to_e4m3) {
      const float unit = w.e4m3_units[output];
#pragma unroll
      for (float& weight : weights.values) weight = decode_e4m3(encode_e4m3(weight * (1 / unit))) * unit;
    }
#pragma unroll
    for (int m = 0; m < kPairsAtOnce; ++m) {
      if (m >= count) break;
      const Chunk x = args.gemm.x.load_chunk(rows[m], col);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[m] = fmaf(x[i], weights[i], sums[m]);
    }
  }
}

// A warp takes one row of a matrix, and reads it again for every few pairs.
__global__ void __launch_bounds__(kThreads) multiply_pieces(const MultiplyArgs args) {
  await_earlier_kernels();
  const ExpertGemmView& gemm = args.gemm;
  const ExpertPiece piece = gemm.pieces[blockIdx.y];
  const MatrixView w = gemm.matrix(piece);
  const int64_t output = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (output >= w.rows || w.codes == nullptr) return;
  const bool has_chunks = args.has_chunks && w.block_cols % kChunk == 0;
  for (int first = 0; first < piece.count; first += kPairsAtOnce) {
    const int32_t* pairs = gemm.pairs + piece.first + first;
    const int count = min(kPairsAtOnce, piece.count - first);
    int rows[kPairsAtOnce];
#pragma unroll
    for (int m = 0; m < kPairsAtOnce; ++m) rows[m] = pairs[min(m, count - 1)] / gemm.pairs_per_row;
    float sums[kPairsAtOnce] = {};
    if (has_chunks) add_chunks(args, w, output, rows, count, sums);
    for (int64_t col = lane; !has_chunks && col < w.cols; col += kWarpSize) {
      const float weight = w.unscaled(output, col);
#pragma unroll
      for (int m = 0; m < kPairsAtOnce; ++m) sums[m] = fmaf(gemm.x.load(rows[m], col), weight, sums[m]);
    }
#pragma unroll
    for (int m = 0; m < kPairsAtOnce; ++m) {
      const float sum = reduce_lanes<Sum>(sums[m]);
      if (lane == m && m < count) gemm.store(w, pairs[m], output, sum);
    }
  }
}

struct ActivateArgs {
  Rows x, out;
  int width;
  ExpertSwiglu rule;
};

template <int kRun>
__global__ void __launch_bounds__(kThreads) activate_rows(const ActivateArgs args) {
  await_earlier_kernels();
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (col >= args.width) return;
  const bool alternates = args.rule.interleaved;
  const Run<kRun> first(args.x, blockIdx.x, alternates ? 2 * col : col);
  const Run<kRun> second(args.x, blockIdx.x, alternates ? 2 * col + kRun : args.width + col);
  const auto loaded = [&](int i) { return (i < kRun ? first : second).values[i % kRun]; };
  Run<kRun> activated;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    activated.values[i] = clamped_swiglu(alternates ? loaded(2 * i) : loaded(i),
                                         alternates ? loaded(2 * i + 1) : loaded(kRun + i), args.rule, args.out);
  }
  activated.store(args.out, blockIdx.x, col);
}

struct CombineArgs {
  Rows outputs, weights, shared, shared_gate, out;
  int count, width;
};

template <int kRun>
__global__ void __launch_bounds__(kThreads) combine_rows(const CombineArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (col >= args.width) return;
  Run<kRun> sum(args.shared, row, col);
  if (args.shared_gate.data != nullptr) {
    const float share = sigmoid(*args.shared_gate.at<float>(row, 0));
#pragma unroll
    for (float& value : sum.values) value *= share;
  }
#pragma unroll 2
  for (int i = 0; i < args.count; ++i)
    sum.add(*args.weights.at<float>(row, i), Run<kRun>(args.outputs, row * args.count + i, col));
  sum.store(args.out, row, col);
}

Grid grid_over(const Tensor& out, bool is_long) {
  return {.blocks_x = out.rows(),
          .blocks_y = ceil_div(out.cols(), (is_long ? kLongRun : 1) * kThreads),
          .threads = kThreads};
}

}  // namespace

void Generic::route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids,
                    const Routing& out) const {
  launch(ctx, route_rows, {.blocks_x = logits.rows(), .threads = kWarpSize},
         RouteArgs{logits, router.bias.data<float>(), router.table.data<int32_t>(), ids.data<int32_t>(),
                   static_cast<int>(logits.cols()), static_cast<int>(router.count), router.scale,
                   out.experts.data<int32_t>(), out.weights.data<float>(), router.scoring, router.renormalizes});
}

void Generic::group_by_expert(Context& ctx, const Tensor& chosen, int64_t experts, const ExpertGroups& out) const {
  launch(ctx, group_pairs, {.threads = kGroupThreads},
         GroupArgs{chosen.data<int32_t>(), static_cast<int>(chosen.size()), static_cast<int>(experts),
                   static_cast<int>(out.pieces.rows()), out.pairs.data<int32_t>(), out.pieces.data<ExpertPiece>()});
}

void Generic::expert_gemm(Context& ctx, const ExpertGemm& gemm) const {
  const auto& [x, groups, w, out] = gemm;
  ctx.note_use("generic.expert_product");
  DenseOperand wide = generic::widen(ctx, x, 0, x.rows, x.recipe == Recipe::int8_block ? DType::f32 : x.dtype);
  wide.values = aligned(ctx, wide.values);
  launch(ctx, multiply_pieces, {ceil_div(w.rows, kThreads / kWarpSize), groups.pieces.rows(), w.parts, kThreads},
         MultiplyArgs{{gemm, wide}, w.cols % kChunk == 0, x.recipe == Recipe::e4m3_token});
}

void Generic::expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const {
  const bool is_long = takes_long_runs(out.cols(), {&x, &out});
  launch(ctx, is_long ? activate_rows<kLongRun> : activate_rows<1>, grid_over(out, is_long),
         ActivateArgs{x, out, static_cast<int>(out.cols()), rule});
}

void Generic::combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                              const Tensor& shared_gate, const Tensor& out) const {
  const bool is_long = takes_long_runs(out.cols(), {&outputs, &shared, &out});
  launch(ctx, is_long ? combine_rows<kLongRun> : combine_rows<1>, grid_over(out, is_long),
         CombineArgs{outputs, weights, shared, shared_gate, out, static_cast<int>(weights.cols()),
                     static_cast<int>(out.cols())});
}

}  // namespace halfbyte::kernels
