// One block for each row, so the order of the sums is fixed. Bound by reading both operands once.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;

struct DistanceArgs {
  Rows x, y;
  float* sums;
  int64_t cols;
};

__global__ void __launch_bounds__(kThreads) sum_distances(const DistanceArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float distance = 0;
  float size = 0;
  for (int64_t col = threadIdx.x; col < args.cols; col += kThreads) {
    const float y = args.y.load(row, col);
    distance += fabsf(args.x.load(row, col) - y);
    size += fabsf(y);
  }
  distance = reduce_block<Sum>(distance);
  __syncthreads();
  size = reduce_block<Sum>(size);
  if (threadIdx.x != 0) return;
  args.sums[2 * row] = distance;
  args.sums[2 * row + 1] = size;
}

}  // namespace

void Generic::l1_distances(Context& ctx, const Tensor& x, const Tensor& y, const Tensor& out) const {
  launch(ctx, sum_distances, {.blocks_x = x.rows(), .threads = kThreads},
         DistanceArgs{x, y, out.data<float>(), x.cols()});
}

}  // namespace halfbyte::kernels
