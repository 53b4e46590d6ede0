// What the backward pass of a linear layer needs beside the forward GEMM: the weight transposed, and the
// gradients of an adapter's factors. Both are bound by memory, the second up to a rank of about 16.
#include <algorithm>

#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/ragged_rows.cuh"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kSide = 64;
constexpr int kTransposeThreads = kSide * kSide / kChunk;

struct TransposeArgs {
  MatrixView w;
  bool has_whole_chunks;
  int64_t first_col, end_col;
  RaggedRows out;
  float* out_scales;

  __device__ __forceinline__ Chunk load(int64_t row, int64_t col) const {
    if (row >= w.rows || col >= end_col) return {};
    if (has_whole_chunks) return load_weight_chunk(w, row, col);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = col + i < end_col ? w.unscaled(row, col + i) : 0;
    return chunk;
  }
};

__global__ void __launch_bounds__(kTransposeThreads) transpose_tiles(const __grid_constant__ TransposeArgs args) {
  __shared__ float tile[kSide][kSide + 1];
  await_earlier_kernels();
  const int line = threadIdx.x / (kSide / kChunk), offset = threadIdx.x % (kSide / kChunk) * kChunk;
  const int first_row = blockIdx.x * kSide, first_out_row = blockIdx.y * kSide;
  Chunk chunk = args.load(first_row + line, args.first_col + first_out_row + offset);
  const bool is_scaled = args.w.global_scales != nullptr && first_row + line < args.w.rows;
  const float scale = is_scaled ? args.w.global_scales[first_row + line] : 1;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) tile[line][offset + i] = chunk[i] * scale;
  __syncthreads();
  if (args.first_col + first_out_row + line >= args.end_col) return;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] = tile[offset + i][line];
  args.out.store(chunk, first_out_row + line, first_row + offset);
  if (first_row + offset == 0) args.out_scales[first_out_row + line] = 1;
}

// A thread sums 4 wide by 16 narrow columns over its block's share of the rows. A second kernel adds the shares in
// order.
constexpr int kOuterThreads = 128;
constexpr int kOwnCols = 4;
constexpr int kNarrowCols = 16;
constexpr int kStagedRows = 64;
constexpr int kRowsInFlight = 8;
constexpr int kOuterBlocks = 528;  // four for each multiprocessor of an H100

struct OuterArgs {
  Rows wide, narrow;
  int rows, wide_cols, narrow_cols, share_rows, shares;
  float* partial_sums;  ///< [shares, narrow_cols, wide_cols]
  float* sums;
  int64_t wide_stride, narrow_stride;  ///< of `sums`
};

template <bool kIsPackedBf16>
__device__ __forceinline__ auto fetch_four(const OuterArgs& args, int row, int col) {
  if constexpr (kIsPackedBf16) {
    return *reinterpret_cast<const uint2*>(args.wide.at<uint16_t>(row, min(col, args.wide_cols - kOwnCols)));
  } else {
    const auto one = [&](int i) { return args.wide.load(row, min(col + i, args.wide_cols - 1)); };
    return make_float4(one(0), one(1), one(2), one(3));
  }
}

__device__ __forceinline__ float4 widen(float4 four) { return four; }
__device__ __forceinline__ float4 widen(uint2 four) {
  return make_float4(low_bf16(four.x), high_bf16(four.x), low_bf16(four.y), high_bf16(four.y));
}

template <bool kIsPackedBf16>
__global__ void __launch_bounds__(kOuterThreads, 4) sum_outer_products(const __grid_constant__ OuterArgs args) {
  __shared__ __align__(16) float staged[kStagedRows][kNarrowCols];
  await_earlier_kernels();
  const int first_narrow = blockIdx.x * kNarrowCols;
  const int col = (blockIdx.y * kOuterThreads + threadIdx.x) * kOwnCols;
  const int end = min(args.rows, (blockIdx.z + 1) * args.share_rows);
  float sums[kNarrowCols][kOwnCols] = {};
  for (int first = blockIdx.z * args.share_rows; first < end; first += kStagedRows) {
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kStagedRows * kNarrowCols / kOuterThreads; ++pass) {
      const int row = (pass * kOuterThreads + threadIdx.x) / kNarrowCols, n = threadIdx.x % kNarrowCols;
      const float value = args.narrow.load(min(first + row, end - 1), min(first_narrow + n, args.narrow_cols - 1));
      staged[row][n] = first + row < end ? value : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int batch = 0; batch < kStagedRows; batch += kRowsInFlight) {
      decltype(fetch_four<kIsPackedBf16>(args, 0, 0)) fetched[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i)
        fetched[i] = fetch_four<kIsPackedBf16>(args, min(first + batch + i, end - 1), col);
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const float4 four = widen(fetched[i]);
        const float wide[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int n = 0; n < kNarrowCols * kOwnCols; ++n) {
          float& sum = sums[n / kOwnCols][n % kOwnCols];
          sum = fmaf(staged[batch + i][n / kOwnCols], wide[n % kOwnCols], sum);
        }
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kNarrowCols; ++n) {
    float* line = args.partial_sums + (int64_t{blockIdx.z} * args.narrow_cols + first_narrow + n) * args.wide_cols;
#pragma unroll
    for (int i = 0; i < kOwnCols; ++i) {
      if (first_narrow + n < args.narrow_cols && col + i < args.wide_cols) line[col + i] = sums[n][i];
    }
  }
}

__global__ void __launch_bounds__(kOuterThreads) add_shares(const __grid_constant__ OuterArgs args) {
  await_earlier_kernels();
  const int col = blockIdx.x * kOuterThreads + threadIdx.x, n = blockIdx.y;
  if (col >= args.wide_cols) return;
  float sum = 0;
#pragma unroll 4
  for (int64_t share = 0; share < args.shares; ++share)
    sum += args.partial_sums[(share * args.narrow_cols + n) * args.wide_cols + col];
  args.sums[col * args.wide_stride + n * args.narrow_stride] += sum;
}

}  // namespace

void Generic::transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const {
  launch(ctx, transpose_tiles,
         {.blocks_x = ceil_div(w.rows, kSide), .blocks_y = ceil_div(out.rows, kSide), .threads = kTransposeThreads},
         TransposeArgs{w.view(), has_whole_chunks(w.view()) && first_col % kChunk == 0, first_col, first_col + out.rows,
                       out.codes, out.global_scales.data<float>()});
}

void Generic::add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  const bool is_a_wide = a.cols() >= b.cols();
  const Tensor& wide = is_a_wide ? a : b;
  const Tensor& narrow = is_a_wide ? b : a;
  Grid grid{.blocks_x = ceil_div(narrow.cols(), kNarrowCols),
            .blocks_y = ceil_div(wide.cols(), kOuterThreads * kOwnCols),
            .threads = kOuterThreads};
  const int64_t most_shares = std::max<int64_t>(1, kOuterBlocks / (grid.blocks_x * grid.blocks_y));
  const int64_t share_rows = round_up(ceil_div(a.rows(), most_shares), kStagedRows);
  grid.blocks_z = ceil_div(a.rows(), share_rows);
  const Tensor partial_sums = ctx.empty({grid.blocks_z, narrow.cols(), wide.cols()}, DType::f32);
  const OuterArgs args{wide,
                       narrow,
                       static_cast<int>(a.rows()),
                       static_cast<int>(wide.cols()),
                       static_cast<int>(narrow.cols()),
                       static_cast<int>(share_rows),
                       static_cast<int>(grid.blocks_z),
                       partial_sums.data<float>(),
                       sums.data<float>(),
                       is_a_wide ? sums.row_stride() : 1,
                       is_a_wide ? 1 : sums.row_stride()};
  const bool is_packed = wide.dtype() == DType::bf16 && is_aligned(wide) && wide.cols() % kOwnCols == 0;
  launch(ctx, is_packed ? sum_outer_products<true> : sum_outer_products<false>, grid, args);
  launch(ctx, add_shares,
         {.blocks_x = ceil_div(wide.cols(), kOuterThreads), .blocks_y = narrow.cols(), .threads = kOuterThreads}, args);
}

}  // namespace halfbyte::kernels
