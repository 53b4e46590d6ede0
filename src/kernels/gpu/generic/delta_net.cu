// The delta net one row after another. Bound by latency: each row waits for the one before.
#include <algorithm>

#include "kernels/delta_net.h"
#include "kernels/gpu/delta_view.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kLargestHead = 256;
constexpr int kThreads = kLargestHead;
constexpr int kLanesPerColumn = 16;
constexpr int kColumnShare = kLargestHead / kLanesPerColumn;

/// The input `back` positions before `row`, of which there is one.
__device__ __forceinline__ float earlier_input(const DeltaView& view, int row, int back, int col) {
  const int slot = view.sequences[row] * view.sizes.taps + (view.positions[row] - back) % view.sizes.taps;
  return back <= row % view.run_rows ? view.qkv.load(row - back, col) : view.history.load(slot, col);
}

// A block takes one head of q, k or v in one row.
__global__ void __launch_bounds__(kThreads) convolve_heads(const __grid_constant__ DeltaView view) {
  await_earlier_kernels();
  const DeltaNetSizes& sizes = view.sizes;
  const int row = blockIdx.x;
  const int value_head = static_cast<int>(blockIdx.y) - 2 * sizes.key_heads;
  const int col = (value_head < 0 ? blockIdx.y * sizes.key_dim : sizes.value_col(value_head)) + threadIdx.x;
  const bool is_inside = threadIdx.x < (value_head < 0 ? sizes.key_dim : sizes.value_dim);
  float sum = 0;
  for (int back = min(sizes.taps - 1, view.positions[row]); is_inside && back >= 0; --back)
    sum =
        fmaf(view.filters[(sizes.taps - 1 - back) * sizes.channels() + col], earlier_input(view, row, back, col), sum);
  float value = silu(sum);
  if (value_head < 0) value /= sqrtf(reduce_block<Sum>(value * value) + kDeltaNormEps);
  if (is_inside) view.convolved.store(row, col, value);
}

// The blocks count rows from the end of each run.
__global__ void __launch_bounds__(kThreads) update_history(const __grid_constant__ DeltaView view) {
  await_earlier_kernels();
  const int row = (blockIdx.x + 1) * view.run_rows - 1 - blockIdx.z;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  const int slot = view.sequences[row] * view.sizes.taps + view.positions[row] % view.sizes.taps;
  if (col < view.sizes.channels()) view.history.store(slot, col, view.qkv.load(row, col));
}

__global__ void __launch_bounds__(kThreads) fill_history_trail(const __grid_constant__ DeltaView view) {
  await_earlier_kernels();
  const int row = blockIdx.x, col = blockIdx.y * kThreads + threadIdx.x, back = blockIdx.z;
  const int position = view.positions[row] - back;
  if (col >= view.sizes.channels() || position < 0) return;
  view.history_trail.store(row * view.sizes.taps + position % view.sizes.taps, col,
                           earlier_input(view, row, back, col));
}

// A team of lanes keeps one column of the matrix in its registers.
__global__ void __launch_bounds__(kThreads) advance_columns(const __grid_constant__ DeltaView view) {
  await_earlier_kernels();
  const DeltaNetSizes& sizes = view.sizes;
  const int first = blockIdx.x * view.run_rows;
  const int head = blockIdx.y;
  const int lane = threadIdx.x % kLanesPerColumn;
  const int col = (blockIdx.z * kThreads + threadIdx.x) / kLanesPerColumn;
  const bool has_column = col < sizes.value_dim;
  const auto holds = [&](int i) { return has_column && lane + i * kLanesPerColumn < sizes.key_dim; };
  float* stored = view.matrix(view.sequences[first], head);
  const int start = lane * sizes.value_dim + col;
  const int stride = kLanesPerColumn * sizes.value_dim;
  float column[kColumnShare];
#pragma unroll
  for (int i = 0; i < kColumnShare; ++i)
    column[i] = holds(i) && view.positions[first] > 0 ? stored[start + i * stride] : 0;
  const auto store = [&](float* matrix) {
#pragma unroll
    for (int i = 0; i < kColumnShare; ++i) {
      if (holds(i)) matrix[start + i * stride] = column[i];
    }
  };

  for (int row = first; row < first + view.run_rows; ++row) {
    const auto load = [&](int first_col, int i) {
      return holds(i) ? view.convolved.load(row, first_col + lane + i * kLanesPerColumn) : 0;
    };
    const float decay = expf(view.log_decay_at(row, head));
    float k[kColumnShare];
    float remembered = 0;
#pragma unroll
    for (int i = 0; i < kColumnShare; ++i) {
      k[i] = load(sizes.key_col(head), i);
      column[i] *= decay;
      remembered = fmaf(column[i], k[i], remembered);
    }
    const float value = has_column ? view.convolved.load(row, sizes.value_col(head) + col) : 0;
    const float delta = view.strength_at(row, head) * (value - reduce_lanes<Sum>(remembered, kLanesPerColumn));
    float read = 0;
#pragma unroll
    for (int i = 0; i < kColumnShare; ++i) {
      column[i] = fmaf(k[i], delta, column[i]);
      read = fmaf(column[i], load(sizes.query_col(head), i), read);
    }
    read = reduce_lanes<Sum>(read, kLanesPerColumn) / sqrtf(sizes.key_dim);
    if (has_column && lane == 0) view.out.store(row, head * sizes.value_dim + col, read);
    if (view.matrix_trail != nullptr) store(view.matrix_after(row, head));
  }
  if (view.matrix_trail == nullptr) store(stored);
}

}  // namespace

void Generic::delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const {
  const DeltaView view(call, convolved);
  const DeltaNetSizes& sizes = view.sizes;
  launch(ctx, convolve_heads,
         {.blocks_x = call.qkv.rows(), .blocks_y = 2 * sizes.key_heads + sizes.value_heads, .threads = kThreads}, view);
  const bool is_tentative = call.is_tentative();
  launch(ctx, is_tentative ? fill_history_trail : update_history,
         {.blocks_x = is_tentative ? call.qkv.rows() : call.runs(),
          .blocks_y = ceil_div(sizes.channels(), kThreads),
          .blocks_z = is_tentative ? sizes.taps : std::min(view.run_rows, sizes.taps),
          .threads = kThreads},
         view);
}

void Generic::delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const {
  ctx.note_use("generic.delta_net");
  const DeltaView view(call, convolved, gates);
  launch(ctx, advance_columns,
         {.blocks_x = call.runs(),
          .blocks_y = view.sizes.value_heads,
          .blocks_z = ceil_div(view.sizes.value_dim, kThreads / kLanesPerColumn),
          .threads = kThreads},
         view);
}

}  // namespace halfbyte::kernels
