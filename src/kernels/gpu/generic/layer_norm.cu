// One block for each row. A row is read three times, the later two from the cache.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/recipes.h"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;

struct NormArgs {
  Rows x, out;
  const float* gain;
  const float* bias;
  int64_t cols;
  float eps;
};

__global__ void __launch_bounds__(kThreads) normalize_layer(const NormArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float sum = 0;
  for (int64_t col = threadIdx.x; col < args.cols; col += kThreads) sum += args.x.load(row, col);
  const float mean = reduce_block<Sum>(sum) / static_cast<float>(args.cols);
  float squares = 0;
  for (int64_t col = threadIdx.x; col < args.cols; col += kThreads) {
    const float centred = args.x.load(row, col) - mean;
    squares = fmaf(centred, centred, squares);
  }
  __syncthreads();
  const float scale = 1 / sqrtf(reduce_block<Sum>(squares) / static_cast<float>(args.cols) + args.eps);
  for (int64_t col = threadIdx.x; col < args.cols; col += kThreads)
    args.out.store(row, col, fmaf((args.x.load(row, col) - mean) * scale, args.gain[col], args.bias[col]));
}

struct GeluArgs {
  Rows x, out;
  int64_t cols;
  Gelu kind;
};

__global__ void __launch_bounds__(kThreads) apply_gelu(const GeluArgs args) {
  await_earlier_kernels();
  for (int64_t col = threadIdx.x; col < args.cols; col += kThreads)
    args.out.store(blockIdx.x, col, gelu_of(args.x.load(blockIdx.x, col), args.kind == Gelu::erf));
}

}  // namespace

void Generic::layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                         const Tensor& out) const {
  launch(ctx, normalize_layer, {.blocks_x = x.rows(), .threads = kThreads},
         NormArgs{x, out, gain.data<float>(), bias.data<float>(), x.cols(), eps});
}

void Generic::gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const {
  launch(ctx, apply_gelu, {.blocks_x = x.rows(), .threads = kThreads}, GeluArgs{x, out, x.cols(), kind});
}

}  // namespace halfbyte::kernels
