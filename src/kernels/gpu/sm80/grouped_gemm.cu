// A grouped GEMM of a few rows with bf16 or block-scaled E4M3 weights, in one launch, bound by reading them once.
//
// A block takes 16 outputs, its warps take turns along the columns, and weights go from memory straight to the MMA's
// registers.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kOutputs = 16;
constexpr int kTurnCols = 128;
constexpr int kPieces = kTurnCols / 32;  // of 8 columns, that a thread takes in a turn
constexpr int64_t kMostRows = 128;

struct GroupedArgs {
  Rows x;
  MatrixView w;
  Rows out;
  int rows;
  int group_outputs;
  int passes;
};

/// Reads weights past L1, and has L2 fetch the 256 bytes around them.
__device__ __forceinline__ uint4 load_once(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

/// One turn's weights of outputs g and g + 8, where g = lane / 4.
template <bool kIsFp8>
struct Weights {
  static constexpr int kLoads = kIsFp8 ? kPieces / 2 : kPieces;
  uint4 loaded[2][kLoads];
  float scales[2] = {1, 1};

  __device__ Weights(const MatrixView& w, int64_t first_output, int col) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t output = first_output + 8 * half + threadIdx.x % kWarpSize / 4;
      const auto* source = static_cast<const uint4*>(w.codes) + (output * w.cols + col) / (kIsFp8 ? 16 : 8);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) loaded[half][i] = load_once(source + 4 * i + threadIdx.x % 4);
      if (kIsFp8) scales[half] = static_cast<const float*>(w.block_scales)[output * w.blocks_per_row + col / kTurnCols];
    }
  }

  __device__ static int first_col(int piece) {
    const int t = threadIdx.x % 4;
    return kIsFp8 ? piece / 2 * 64 + 16 * t + piece % 2 * 8 : 32 * piece + 8 * t;
  }

  __device__ uint32_t pair(int half, int piece, int index) const {
    const uint4& four = loaded[half][kIsFp8 ? piece / 2 : piece];
    const uint32_t words[] = {four.x, four.y, four.z, four.w};
    return kIsFp8 ? decode_e4m3_pair(words[piece % 2 * 2 + index / 2], index % 2) : words[index];
  }
};

/// A block takes `kEights` times 8 rows of x.
template <bool kIsFp8, int kEights>
__global__ void __launch_bounds__(kThreads, kEights == 1 ? 8 : 4) multiply_groups(const GroupedArgs args) {
  __shared__ float partials[kWarps][8 * kEights][kOutputs + 1];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int first_output = blockIdx.x / args.passes * kOutputs, first_row = blockIdx.x % args.passes * 8 * kEights;
  const int cols = static_cast<int>(args.w.cols), group_col = first_output / args.group_outputs * cols;
  int col = warp * kTurnCols;
  Weights<kIsFp8> weights(args.w, first_output, col);
  const float global_scale = args.w.global_scales[first_output + threadIdx.x % kOutputs];
  await_earlier_kernels();

  float sums[kEights][4] = {};
  while (true) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const uint16_t* x = args.x.at<uint16_t>(min(first_row + 8 * eight + lane / 4, args.rows - 1), group_col + col);
      float turn[4] = {};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 inputs = *reinterpret_cast<const uint4*>(x + weights.first_col(piece));
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t a[] = {weights.pair(0, piece, i), weights.pair(1, piece, i), weights.pair(0, piece, i + 1),
                                weights.pair(1, piece, i + 1)};
          mma_bf16(turn, a, i == 0 ? inputs.x : inputs.z, i == 0 ? inputs.y : inputs.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[eight][i] = fmaf(turn[i], weights.scales[i / 2], sums[eight][i]);
    }
    col += kWarps * kTurnCols;
    if (col >= cols) break;
    weights = Weights<kIsFp8>(args.w, first_output, col);
  }

#pragma unroll
  for (int i = 0; i < 4 * kEights; ++i)
    partials[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = sums[i / 4][i % 4];
  __syncthreads();
  for (int row = threadIdx.x / kOutputs; row < min(8 * kEights, args.rows - first_row); row += kThreads / kOutputs) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kWarps; ++part) sum += partials[part][row][threadIdx.x % kOutputs];
    args.out.store(first_row + row, first_output + threadIdx.x % kOutputs, sum * global_scale);
  }
}

}  // namespace

bool Sm80::try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const {
  const int64_t group_outputs = w.rows / (x.cols() / w.cols);
  const bool is_fp8 = w.format == Format::fp8 && w.codes.dtype() == DType::e4m3 && w.block_cols == kTurnCols;
  const bool is_bf16 = w.format == Format::dense && w.codes.dtype() == DType::bf16;
  if (x.rows() > kMostRows || x.dtype() != DType::bf16 || !(is_fp8 || is_bf16) || group_outputs % kOutputs != 0 ||
      w.cols % kTurnCols != 0 || w.cols < kWarps * kTurnCols || !is_aligned(x) || !is_aligned(w.codes)) {
    return false;
  }
  ctx.note_use("sm80.grouped_product");
  const bool is_few = x.rows() <= 8;
  const auto kernel = is_fp8 ? (is_few ? multiply_groups<true, 1> : multiply_groups<true, 4>)
                             : (is_few ? multiply_groups<false, 1> : multiply_groups<false, 4>);
  const int64_t passes = ceil_div(x.rows(), 32);
  launch(ctx, kernel, {.blocks_x = w.rows / kOutputs * passes, .threads = kThreads},
         GroupedArgs{x, w.view(), out, static_cast<int>(x.rows()), static_cast<int>(group_outputs),
                     static_cast<int>(passes)});
  return true;
}

}  // namespace halfbyte::kernels
