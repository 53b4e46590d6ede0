// The calibrated quantiser's passes beside its GEMMs. Gathers and norms are bound by memory. Rounding is a chain of
// dependent steps along each row, so sixteen lanes share a row and each tries one scale.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/solver.h"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kGatherCols = 8 * kThreads;

struct GatherArgs {
  Rows x, base, out;
  const int32_t* rows;
  const int32_t* cols;
  const float* row_scales;
  float scale;
  bool is_symmetric;
  int out_cols;
};

__global__ void __launch_bounds__(kThreads) gather_entries(const __grid_constant__ GatherArgs args) {
  await_earlier_kernels();
  const int i = blockIdx.x, row = args.rows != nullptr ? args.rows[i] : i;
  const float scale = args.scale * (args.row_scales != nullptr ? args.row_scales[i] : 1);
  const int first = blockIdx.y * kGatherCols, end = min(args.out_cols, first + kGatherCols);
  for (int j = first + threadIdx.x; j < end; j += kThreads) {
    const int col = args.cols != nullptr ? args.cols[j] : j;
    const bool is_mirrored = args.is_symmetric && col > row;
    const float value = row < 0 ? 0 : args.x.load(is_mirrored ? col : row, is_mirrored ? row : col);
    args.out.store(i, j, (args.base ? args.base.load(i, j) : 0) + scale * value);
  }
}

struct NormArgs {
  Rows x, out;
  int cols;
};

__global__ void __launch_bounds__(kThreads) norms_of_rows(const __grid_constant__ NormArgs args) {
  await_earlier_kernels();
  float squares = 0, amax = 0;
  for (int col = threadIdx.x; col < args.cols; col += kThreads) {
    const float value = args.x.load(blockIdx.x, col);
    squares = fmaf(value, value, squares);
    amax = device_grow_amax(amax, value);
  }
  squares = reduce_block<Sum>(squares);
  amax = reduce_block<Amax>(amax);
  if (threadIdx.x < 2) args.out.store(blockIdx.x, threadIdx.x, threadIdx.x == 0 ? squares : amax);
}

constexpr int kRowLanes = 16;
constexpr int kBlockRows = kThreads / kRowLanes;

struct PanelArgs {
  Rows weights, carried, factor, errors, codes, block_scales;
  const int32_t* row_places;
  const int32_t* col_places;
  int rows, cols;
};

/// The lane of a row with the least loss, and the first among equals.
__device__ __forceinline__ int best_lane(float loss, int lane) {
  loss = fminf(loss, INFINITY);  // NaN would leave the lanes at odds
#pragma unroll
  for (int mask = 1; mask < kRowLanes; mask *= 2) {
    const float other_loss = shuffle_xor(loss, mask);
    const int other_lane = shuffle_xor(lane, mask);
    if (other_loss < loss || (other_loss == loss && other_lane < lane)) loss = other_loss, lane = other_lane;
  }
  return lane;
}

template <int kBlock>
__global__ void __launch_bounds__(kThreads) round_with_feedback(const __grid_constant__ PanelArgs args) {
  static_assert(ScaleCandidates<kBlock>::kCount <= kRowLanes, "each candidate needs a lane");
  __shared__ float all_carried[kBlockRows][Panel::kMostCols];
  __shared__ float all_errors[kBlockRows][kBlock];
  await_earlier_kernels();
  const int lane = threadIdx.x % kRowLanes, wanted = blockIdx.x * kBlockRows + threadIdx.x / kRowLanes;
  const int row = min(wanted, args.rows - 1), place = args.row_places[row];
  float* carried = all_carried[threadIdx.x / kRowLanes];
  float* errors = all_errors[threadIdx.x / kRowLanes];
  for (int i = lane; i < args.cols; i += kRowLanes) carried[i] = args.carried ? *args.carried.at<float>(row, i) : 0;
  for (int first = args.cols - kBlock; first >= 0; first -= kBlock) {
    __syncthreads();
    const FeedbackBlock<kBlock> block{args.weights.at<float>(row, first), carried + first,
                                      args.factor.at<float>(first, first), args.factor.stride_bytes / 4};
    const ScaleCandidates<kBlock> candidates = block.candidates();
    const int own = min(lane, ScaleCandidates<kBlock>::kCount - 1);
    const float scale = candidates.scale(own);
    float levels[kBlock];
    if (best_lane(block.round(scale, levels), lane) == lane) {
#pragma unroll
      for (int j = 0; j < kBlock; ++j) errors[j] = block.weights[j] - levels[j] * scale;
      if (wanted == row) {
        store_block(levels, candidates.byte(own), args.col_places + first, args.codes.at<uint8_t>(place, 0),
                    args.block_scales.at<uint8_t>(place, 0));
      }
    }
    __syncthreads();
    for (int j = lane; j < kBlock && wanted == row; j += kRowLanes) *args.errors.at<float>(row, first + j) = errors[j];
    for (int i = lane; i < first; i += kRowLanes) {
      float sum = carried[i];
#pragma unroll
      for (int j = 0; j < kBlock; ++j) sum = fmaf(errors[j], *args.factor.at<float>(first + j, i), sum);
      carried[i] = sum;
    }
  }
}

}  // namespace

void Generic::gather(Context& ctx, const Gather& gather, const Tensor& out) const {
  launch(ctx, gather_entries,
         {.blocks_x = out.rows(), .blocks_y = ceil_div(out.cols(), kGatherCols), .threads = kThreads},
         GatherArgs{gather.x, gather.base, out, gather.rows.data<int32_t>(), gather.cols.data<int32_t>(),
                    gather.row_scales.data<float>(), gather.scale, gather.is_symmetric, static_cast<int>(out.cols())});
}

void Generic::row_norms(Context& ctx, const Tensor& x, const Tensor& out) const {
  launch(ctx, norms_of_rows, {.blocks_x = x.rows(), .threads = kThreads}, NormArgs{x, out, static_cast<int>(x.cols())});
}

void Generic::round_panel(Context& ctx, const Panel& panel) const {
  const Tensor& weights = panel.weights;
  launch(ctx, panel.format == Format::nvfp4 ? round_with_feedback<kNvfp4Block> : round_with_feedback<kMxBlock>,
         {.blocks_x = ceil_div(weights.rows(), kBlockRows), .threads = kThreads},
         PanelArgs{weights, panel.carried, panel.factor, panel.errors, panel.codes, panel.block_scales,
                   panel.row_places.data<int32_t>(), panel.col_places.data<int32_t>(), static_cast<int>(weights.rows()),
                   static_cast<int>(weights.cols())});
}

}  // namespace halfbyte::kernels
