// The delta net's convolution over a run. Bound by memory. A thread slides down one piece of 16 rows.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_convolve.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 16;
constexpr int kBefore = kDeltaTaps - 1;

__global__ void __launch_bounds__(kThreads, 3) convolve_tiles(const __grid_constant__ DeltaView view) {
  const int col = (blockIdx.y * kThreads + threadIdx.x) * PieceFilter::kCols;
  const bool is_inside = col < view.sizes.channels();
  const PieceFilter filter(view, is_inside ? col : 0);
  await_earlier_kernels();
  const int rows = view.run_rows;
  const int first = blockIdx.x * kRows;
  uint4 pieces[kBefore + kRows];
#pragma unroll
  for (int i = 0; i < kBefore + kRows; ++i) pieces[i] = filter.input(min(max(first + i - kBefore, 0), rows - 1));
  // Only the first tile reads the history, so it can also replace it.
  if (first == 0 && is_inside) {
    const int sequence = view.sequences[0], position = view.positions[0];
#pragma unroll
    for (int i = 0; i < kBefore; ++i) pieces[i] = filter.remembered(sequence, position + i - kBefore);
    for (int row = max(rows - kDeltaTaps, 0); row < rows; ++row)
      *filter.slot(sequence, position + row) = filter.input(row);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const uint4 result = filter(pieces + i);
    if (is_inside && first + i < rows) *reinterpret_cast<uint4*>(view.convolved.at<uint16_t>(first + i, col)) = result;
  }
}

}  // namespace

void convolve_run(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) {
  launch(ctx, convolve_tiles,
         {.blocks_x = ceil_div(convolved.rows(), kRows),
          .blocks_y = ceil_div(convolved.cols(), kThreads * PieceFilter::kCols),
          .threads = kThreads},
         DeltaView(call, convolved));
}

}  // namespace halfbyte::kernels::sm80
