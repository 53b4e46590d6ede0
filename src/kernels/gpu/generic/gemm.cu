// A dense GEMM on ordinary cores, and the pass that turns any GEMM's sums into the layer's output.
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"

namespace halfbyte::kernels {
namespace {

constexpr int kTile = 64;
constexpr int kDepth = 16;
constexpr int kPerThread = 4;
constexpr int kSide = kTile / kPerThread;

struct GemmArgs {
  Rows a, b, sums;
  int64_t a_rows, b_rows, depth;
};

template <class Number>
__device__ void load_tile(const Rows& source, int64_t first_row, int64_t rows, int64_t first_col, int64_t cols,
                          Number (&tile)[kDepth][kTile + 1]) {
  for (int i = threadIdx.x; i < kTile * kDepth; i += kSide * kSide) {
    const int64_t row = first_row + i / kDepth;
    const int64_t col = first_col + i % kDepth;
    Number value = 0;
    if (row < rows && col < cols) {
      if constexpr (std::is_integral_v<Number>) {
        value = *source.at<int8_t>(row, col);
      } else {
        value = source.load(row, col);
      }
    }
    tile[i % kDepth][i / kDepth] = value;
  }
}

__device__ __forceinline__ float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
__device__ __forceinline__ int32_t multiply_add(int32_t a, int32_t b, int32_t sum) { return a * b + sum; }

template <class Number>
__global__ void gemm(const GemmArgs args) {
  __shared__ Number a[kDepth][kTile + 1];
  __shared__ Number b[kDepth][kTile + 1];
  await_earlier_kernels();
  const int64_t first_m = int64_t{blockIdx.x} * kTile;
  const int64_t first_n = int64_t{blockIdx.y} * kTile;
  const int m = threadIdx.x / kSide;
  const int n = threadIdx.x % kSide;
  Number sums[kPerThread][kPerThread] = {};
  for (int64_t first_k = 0; first_k < args.depth; first_k += kDepth) {
    load_tile(args.a, first_m, args.a_rows, first_k, args.depth, a);
    load_tile(args.b, first_n, args.b_rows, first_k, args.depth, b);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kPerThread * kPerThread; ++i) {
        Number& sum = sums[i / kPerThread][i % kPerThread];
        sum = multiply_add(a[k][m + i / kPerThread * kSide], b[k][n + i % kPerThread * kSide], sum);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kPerThread * kPerThread; ++i) {
    const int64_t row = first_m + m + i / kPerThread * kSide;
    const int64_t col = first_n + n + i % kPerThread * kSide;
    if (row < args.a_rows && col < args.b_rows) *args.sums.at<Number>(row, col) = sums[i / kPerThread][i % kPerThread];
  }
}

constexpr int kFinishThreads = 256;
constexpr int kFinishCols = 4 * kFinishThreads;

struct FinishArgs {
  Rows sums, lora_sums;
  bool is_integer;
  EpilogueView epilogue;
};

__global__ void finish_sums(const FinishArgs args) {
  await_earlier_kernels();
  const EpilogueView& epilogue = args.epilogue;
  const int64_t m = blockIdx.x;
  const auto output = [&](int64_t n) {
    const float sum = args.is_integer ? static_cast<float>(*args.sums.at<int32_t>(m, n)) : *args.sums.at<float>(m, n);
    return epilogue.output(m, n, sum, args.lora_sums ? *args.lora_sums.at<float>(m, n) : 0);
  };
  float y[kFinishCols / kFinishThreads];
  const int64_t first = int64_t{blockIdx.y} * kFinishCols + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kFinishCols / kFinishThreads; ++i) {
    const int64_t n = min(first + i * kFinishThreads, epilogue.out_cols - 1);
    y[i] = epilogue.swiglu ? swiglu(output(n), output(epilogue.out_cols + n), epilogue.out) : output(n);
  }
#pragma unroll
  for (int i = 0; i < kFinishCols / kFinishThreads; ++i) {
    if (first + i * kFinishThreads < epilogue.out_cols) epilogue.store(m, first + i * kFinishThreads, y[i]);
  }
}

}  // namespace

void Generic::multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  ctx.note_use("generic.gemm");
  launch(ctx, a.dtype() == DType::i8 ? gemm<int32_t> : gemm<float>,
         {.blocks_x = ceil_div(a.rows(), kTile), .blocks_y = ceil_div(b.rows(), kTile), .threads = kSide * kSide},
         GemmArgs{a, b, sums, a.rows(), b.rows(), a.cols()});
}

void generic::finish(Context& ctx, const Tensor& sums, const Tensor& lora_sums, const Tensor& x_scales,
                     const Tensor& w_scales, const Epilogue& epilogue, const Tensor& out) {
  launch(ctx, finish_sums,
         {.blocks_x = out.rows(), .blocks_y = ceil_div(out.cols(), kFinishCols), .threads = kFinishThreads},
         FinishArgs{sums, lora_sums, sums.dtype() == DType::i32, {x_scales, w_scales, epilogue, out}});
}

}  // namespace halfbyte::kernels
