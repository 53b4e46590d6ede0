// ParoQuant's rotations in shared memory, and the reordering of E4M3 rows that came in the other order.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {
namespace {

struct TurnArgs {
  Rows x, out;
  const float* channel_scales;
  const uint8_t* pairs;
  const float* turns;
  int cols, rounds;
};

// A block takes one group of one row of one partition, and a thread one pair of each round.
__global__ void turn_group(const TurnArgs args) {
  __shared__ float values[kRotationGroup];
  await_earlier_kernels();
  const int first = blockIdx.y * kRotationGroup;
  const int64_t partition = blockIdx.z;
  for (int i = threadIdx.x; i < kRotationGroup; i += blockDim.x)
    values[i] = args.x.load(blockIdx.x, first + i) * args.channel_scales[partition * args.cols + first + i];
  __syncthreads();
  for (int round = 0; round < args.rounds; ++round) {
    const int64_t at = (partition * args.rounds + round) * args.cols + first + 2 * threadIdx.x;
    turn_pair(values[args.pairs[at]], values[args.pairs[at + 1]], args.turns[at], args.turns[at + 1]);
    __syncthreads();
  }
  for (int i = threadIdx.x; i < kRotationGroup; i += blockDim.x)
    args.out.store(partition * gridDim.x + blockIdx.x, first + i, values[i]);
}

struct ReorderArgs {
  Rows x, out;
  int cols;
};

__global__ void reorder_row(const ReorderArgs args) {
  await_earlier_kernels();
  for (int col = threadIdx.x; col < args.cols; col += blockDim.x)
    *args.out.at<uint8_t>(blockIdx.x, interleaved_col(col)) = *args.x.at<uint8_t>(blockIdx.x, col);
}

}  // namespace

void generic::apply_givens(Context& ctx, const Tensor& x, const Rotations& rotations, const Tensor& out) {
  launch(ctx, turn_group, {x.rows(), x.cols() / kRotationGroup, rotations.partitions.count, kRotationGroup / 2},
         TurnArgs{x, out, rotations.channel_scales.data<float>(), rotations.pairs.data<uint8_t>(),
                  rotations.turns.data<float>(), static_cast<int>(x.cols()), static_cast<int>(rotations.rounds())});
}

Prepared generic::in_order(Context& ctx, Prepared x, bool interleaved) {
  if (x.interleaved == interleaved) return x;
  const Tensor reordered = ctx.empty(x.values.shape(), x.values.dtype());
  launch(ctx, reorder_row, {.blocks_x = reordered.rows()}, ReorderArgs{x.values, reordered, static_cast<int>(x.cols)});
  x.values = reordered;
  x.interleaved = interleaved;
  return x;
}

}  // namespace halfbyte::kernels
