// The two GEMMs of the routing. They are small, so each warp reads its operands straight into registers, with the depth
// and the columns in whatever order gives it 16 bytes at a time.
//
// The logits decide which blocks are listed, so they keep f32's accuracy: an operand is the sum of two TF32 numbers,
// and three MMAs take all products but that of the two small parts. The coarse output is stored in bf16, and needs only
// one.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/block_sparse.h"
#include "kernels/gpu/sm80/ptx.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 32;  ///< of a warp
constexpr int kCols = 64;

/// The nearest TF32 number.
__device__ __forceinline__ float large_part(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1FFFU);
}
__device__ __forceinline__ float small_part(float x) { return x - large_part(x); }

/// sums[16, 8] += a[16, 8] b[8, 8]^T
__device__ __forceinline__ void mma_tf32(float (&sums)[4], float4 a, float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)), "r"(__float_as_uint(a.w)),
        "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

/// Lane 4g + t holds depths 4t to 4t + 3 of each 16. Column c of its MMA j is column 32 (j / 4) + 4c + j % 4.
template <bool kWritesLogits>
__global__ void __launch_bounds__(kThreads) multiply_tiles(const __grid_constant__ generic::MeansGemm args) {
  await_earlier_kernels();
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4, head = args.first_head + blockIdx.z;
  const int first_row = (blockIdx.y * kThreads + threadIdx.x) / kWarpSize * kRows, first_col = blockIdx.x * kCols;
  if (first_row >= args.out.rows) return;
  const auto four = [](const generic::Matrices& x, int matrix, int row, int col) {
    return __ldg(reinterpret_cast<const float4*>(x.at(matrix, 0) + min(row, x.rows - 1) * x.stride + col));
  };
  const auto part = [](float4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; };
  float sums[kRows / 16][kCols / 8][4] = {};
#pragma unroll 2
  for (int depth = 4 * t; depth - 4 * t < args.a.cols; depth += 16) {
    float4 a[kRows / 8], b[kCols / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i)
      a[i] = four(args.a, kWritesLogits ? head : blockIdx.z, first_row + 8 * i + g, depth);
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const int col = first_col + j / 4 * 32 + 4 * g;
      b[j] = kWritesLogits ? four(args.b, head, col + j % 4, depth) : four(args.b, head, depth + j % 4, col);
    }
    const auto multiply = [&](int d, auto of_a, auto of_b) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        const auto right = [&](int k) { return of_b(kWritesLogits ? part(b[j], k) : part(b[j / 4 * 4 + k], j % 4)); };
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          const auto left = [&](int h, int k) { return of_a(part(a[2 * i + h], k)); };
          mma_tf32(sums[i][j], {left(0, d), left(1, d), left(0, d + 1), left(1, d + 1)}, {right(d), right(d + 1)});
        }
      }
    };
    const auto large = [](float x) { return large_part(x); };
    const auto small = [](float x) { return small_part(x); };
#pragma unroll
    for (int d = 0; d < 4; d += 2) {
      if constexpr (kWritesLogits) multiply(d, large, small), multiply(d, small, large);
      multiply(d, large, large);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = first_row + 8 * i + g;
    if (row >= args.out.rows) return;
    float* out = args.out.at(kWritesLogits ? blockIdx.z : head, row) + first_col + 8 * t;
#pragma unroll
    for (int run = 0; run < kCols / 16; ++run) {
      const auto sum = [&](int j) { return sums[i / 2][run / 2 * 4 + j][i % 2 * 2 + run % 2] * args.scale; };
      *reinterpret_cast<float4*>(out + run / 2 * 32 + run % 2 * 4) = {sum(0), sum(1), sum(2), sum(3)};
    }
  }
}

}  // namespace

void multiply_means(Context& ctx, const generic::MeansGemm& gemm) {
  launch(ctx, gemm.writes_logits ? multiply_tiles<true> : multiply_tiles<false>,
         {.blocks_x = ceil_div(gemm.out.cols, kCols),
          .blocks_y = ceil_div(gemm.out.rows, kThreads / kWarpSize * kRows),
          .blocks_z = gemm.heads,
          .threads = kThreads},
         gemm);
}

}  // namespace halfbyte::kernels::sm80
