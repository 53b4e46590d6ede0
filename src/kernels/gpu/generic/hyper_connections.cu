// Hyper-connections in f32. The projection has so few outputs that its columns are shared out among blocks, and the
// kernel that collapses the streams adds up their parts. For many rows all three kernels are bound by memory.
#include <algorithm>

#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/runs.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/hyper_connections.h"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kProjectWarps = 4;
// A warp's rows and outputs. Many rows want each weight read once for several; a few want many warps.
constexpr int kManyRows = 4;
constexpr int kManyOutputs = 24;
constexpr int kFewOutputs = 6;
constexpr int kMostSums = 1 + kMostStreams * (2 + kMostStreams);
constexpr int kMostShares = 128;

struct ProjectArgs {
  Rows streams;
  const float* projection;
  int rows, cols, outputs, shares;
  float* parts;  ///< [rows, outputs + 1, shares], ending with the sum of squares
};

// A warp takes `kRows` rows, `kOutputs` outputs and one share of the columns.
template <int kRun, int kRows, int kOutputs>
__global__ void __launch_bounds__(kProjectWarps* kWarpSize) project(const ProjectArgs args) {
  await_earlier_kernels();
  const int first_row = (blockIdx.x * kProjectWarps + threadIdx.x / kWarpSize) * kRows;
  if (first_row >= args.rows) return;
  const int lane = threadIdx.x % kWarpSize;
  const int first_output = blockIdx.z * kOutputs;
  float sums[kRows][kOutputs + 1] = {};
  for (int col = (blockIdx.y * kWarpSize + lane) * kRun; col < args.cols; col += args.shares * kWarpSize * kRun) {
    Run<kRun> x[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      x[row] = Run<kRun>(args.streams, min(first_row + row, args.rows - 1), col);
      sums[row][kOutputs] = x[row].dot(x[row], sums[row][kOutputs]);
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const Run<kRun> weights(args.projection + (min(first_output + i, args.outputs - 1) * args.cols + col));
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row][i] = x[row].dot(weights, sums[row][i]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float own = 0;
#pragma unroll
    for (int i = 0; i <= kOutputs; ++i) {
      const float sum = reduce_lanes<Sum>(sums[row][i]);
      if (lane == i) own = sum;
    }
    const int output = lane == kOutputs ? args.outputs : first_output + lane;
    const bool is_result = lane == kOutputs ? blockIdx.z == 0 : lane < kOutputs && output < args.outputs;
    if (is_result && first_row + row < args.rows)
      args.parts[(int64_t{first_row + row} * (args.outputs + 1) + output) * args.shares + blockIdx.y] = own;
  }
}

struct CollapseArgs {
  ProjectArgs projected;
  StreamRule rule;
  const float* base;
  const float* scale;
  int width;
  Rows out;
  float* mixing;
};

// z = projection rms(streams), for the block's row.
__device__ void add_up_parts(const CollapseArgs& args, float* z) {
  constexpr int kLanes = 8;  // for one sum
  const ProjectArgs& projected = args.projected;
  const int count = projected.outputs + 1;
  for (int first = 0; first < count; first += kThreads / kLanes) {
    const int index = first + threadIdx.x / kLanes;
    const float* parts = projected.parts + (int64_t{blockIdx.x} * count + min(index, count - 1)) * projected.shares;
    float sum = 0;
#pragma unroll 16
    for (int share = threadIdx.x % kLanes; share < projected.shares; share += kLanes) sum += parts[share];
    sum = reduce_lanes<Sum>(sum, kLanes);
    if (index < count && threadIdx.x % kLanes == 0) z[index] = sum;
  }
  __syncthreads();
  if (threadIdx.x < projected.outputs)
    z[threadIdx.x] *= 1 / sqrtf(z[projected.outputs] / static_cast<float>(projected.cols) + args.rule.norm_eps);
  __syncthreads();
}

// With a mixing to compute, each row's last block does only that: Sinkhorn's rounds are one long chain.
template <int kRun>
__global__ void __launch_bounds__(kThreads) collapse_streams(const CollapseArgs args) {
  __shared__ float z[kMostSums];
  __shared__ float pre[kMostStreams];
  await_earlier_kernels();
  add_up_parts(args, z);
  const StreamRule& rule = args.rule;
  const int blocks = gridDim.y - (args.mixing != nullptr ? 1 : 0);
  if (blockIdx.y == blocks) {
    if (threadIdx.x > 0) return;
    float* mixing = args.mixing + int64_t{blockIdx.x} * rule.mixing_size();
    if (rule.streams == 4) return compute_mixing<4>(rule, 4, z, args.base, args.scale, mixing);
    return compute_mixing<kMostStreams>(rule, rule.streams, z, args.base, args.scale, mixing);
  }
  if (threadIdx.x < rule.streams)
    pre[threadIdx.x] = logistic(z[threadIdx.x] * args.scale[0] + args.base[threadIdx.x]) + rule.eps;
  __syncthreads();
  for (int col = (blockIdx.y * kThreads + threadIdx.x) * kRun; col < args.width; col += blocks * kThreads * kRun) {
    Run<kRun> x;
#pragma unroll 4
    for (int i = 0; i < rule.streams; ++i)
      x.add(pre[i], Run<kRun>(args.projected.streams, blockIdx.x, i * args.width + col));
    x.store(args.out, blockIdx.x, col);
  }
}

struct SpreadArgs {
  Rows streams, y, mixing, out;
  int count, width;
};

template <int kRun>
__global__ void __launch_bounds__(kThreads) spread_streams(const SpreadArgs args) {
  await_earlier_kernels();
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (col >= args.width) return;
  const float* post = args.mixing.at<float>(blockIdx.x, 0);
  const Run<kRun> y(args.y, blockIdx.x, col);
  Run<kRun> before[kMostStreams];
#pragma unroll
  for (int i = 0; i < kMostStreams; ++i) {
    if (i < args.count) before[i] = Run<kRun>(args.streams, blockIdx.x, i * args.width + col);
  }
  for (int j = 0; j < args.count; ++j) {
    Run<kRun> after;
    after.add(post[j], y);
#pragma unroll
    for (int i = 0; i < kMostStreams; ++i) {
      if (i < args.count) after.add(post[(i + 1) * args.count + j], before[i]);
    }
    after.store(args.out, blockIdx.x, j * args.width + col);
  }
}

}  // namespace

void Generic::hyper_collapse(Context& ctx, const Tensor& streams, const HyperConnection& connection, const Tensor& out,
                             const Tensor& mixing) const {
  const bool is_long = takes_long_runs(out.cols(), {&streams, &out, &connection.projection.codes});
  const int64_t run = is_long ? kLongRun : 1;
  const int64_t rows = streams.rows();
  const int64_t outputs = connection.projection.rows;
  const bool has_many_rows = is_long && rows >= 16 * kProjectWarps * kManyRows;
  const int64_t row_blocks = ceil_div(rows, kProjectWarps * (has_many_rows ? kManyRows : 1));
  const int64_t wanted_blocks = 6 * int64_t{ctx.gpu().multiprocessors};
  const int64_t steps = ceil_div(streams.cols(), run * kWarpSize);
  const int64_t most_shares = std::clamp<int64_t>(wanted_blocks / row_blocks, 1, kMostShares);
  const int64_t shares = ceil_div(steps, ceil_div(steps, most_shares));
  const Tensor parts = ctx.empty({rows, outputs + 1, shares}, DType::f32);
  const ProjectArgs projected{streams,
                              connection.projection.codes.data<float>(),
                              static_cast<int>(rows),
                              static_cast<int>(streams.cols()),
                              static_cast<int>(outputs),
                              static_cast<int>(shares),
                              parts.data<float>()};
  launch(ctx,
         has_many_rows ? project<kLongRun, kManyRows, kManyOutputs>
         : is_long     ? project<kLongRun, 1, kFewOutputs>
                       : project<1, 1, kFewOutputs>,
         {row_blocks, shares, ceil_div(outputs, has_many_rows ? kManyOutputs : kFewOutputs), kProjectWarps * kWarpSize},
         projected);

  const int64_t blocks = std::min(ceil_div(out.cols(), run * kThreads), ceil_div(wanted_blocks, rows));
  launch(ctx, is_long ? collapse_streams<kLongRun> : collapse_streams<1>,
         {.blocks_x = rows, .blocks_y = blocks + (mixing ? 1 : 0), .threads = kThreads},
         CollapseArgs{projected, connection.rule, connection.base.data<float>(), connection.scale.data<float>(),
                      static_cast<int>(out.cols()), out, mixing.data<float>()});
}

void Generic::hyper_spread(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing,
                           const Tensor& out) const {
  const bool is_long = takes_long_runs(y.cols(), {&streams, &y, &out});
  launch(
      ctx, is_long ? spread_streams<kLongRun> : spread_streams<1>,
      {.blocks_x = y.rows(), .blocks_y = ceil_div(y.cols(), (is_long ? kLongRun : 1) * kThreads), .threads = kThreads},
      SpreadArgs{streams, y, mixing, out, static_cast<int>(streams.cols() / y.cols()), static_cast<int>(y.cols())});
}

}  // namespace halfbyte::kernels
