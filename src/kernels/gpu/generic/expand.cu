// Weights and prepared inputs as the dense operands of a GEMM. Bound by memory.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kChunksPerBlock = kThreads / kTileRows;

struct ExpandArgs {
  MatrixView w;
  Rows values;
  int64_t cols;   ///< of `values`, which may be padded
  float* scales;  ///< set for FP4 under e4m3-token alone
  bool as_bytes;
};

// A block takes 128 columns of one tile. A warp's 8 rows by 4 chunks are whole 32-byte sectors on both sides.
__global__ void __launch_bounds__(kThreads) expand_chunks(const ExpandArgs args) {
  await_earlier_kernels();
  const int64_t row = int64_t{blockIdx.y} * kTileRows + threadIdx.x / 64 * 8 + threadIdx.x % 32 / 4;
  const int64_t col = (int64_t{blockIdx.x} * kChunksPerBlock + threadIdx.x / 32 % 2 * 4 + threadIdx.x % 4) * kChunk;
  if (row >= args.w.rows || col >= args.cols) return;
  Chunk chunk = col < args.w.cols ? load_weight_chunk(args.w, row, col) : Chunk{};
  if (args.scales != nullptr) {
    const float unit = args.w.e4m3_units[row];
    if (col == 0) args.scales[row] = args.w.global_scales[row] * unit;
    const uint4 bytes = encode_e4m3_chunk(chunk, 1 / unit);
    if (args.as_bytes) {
      *reinterpret_cast<uint4*>(args.values.at<uint8_t>(row, col)) = bytes;
      return;
    }
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = decode_e4m3(static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8)));
  }
  args.values.store_chunk(row, col, chunk);
}

__global__ void expand_values(const ExpandArgs args) {
  await_earlier_kernels();
  for (int64_t col = threadIdx.x; col < args.cols; col += blockDim.x)
    args.values.store(blockIdx.x, col, args.w.unscaled(blockIdx.x, col));
}

__global__ void __launch_bounds__(kThreads) unpack_chunks(const ExpandArgs args) {
  await_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= args.w.rows) return;
#pragma unroll 2
  for (int col = threadIdx.x % kWarpSize * kChunk; col < args.cols; col += kWarpSize * kChunk) {
    *reinterpret_cast<uint4*>(args.values.at<int8_t>(row, col)) =
        encode_int8_chunk(load_packed_int_chunk(args.w, row, col), Int8Scale(127));
  }
}

struct WidenArgs {
  Recipe recipe;
  Rows codes, block_scales, values;
  int64_t cols;
};

__global__ void widen_rows(const WidenArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int64_t col = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * kChunk;
  if (col >= args.cols) return;
  Chunk chunk;
  if (args.recipe == Recipe::nvfp4 || args.recipe == Recipe::mxfp4) {
    const uint2 words = *reinterpret_cast<const uint2*>(args.codes.at<uint8_t>(row, col / 2));
    const float scale = args.recipe == Recipe::nvfp4
                            ? decode_e4m3(*args.block_scales.at<uint8_t>(row, col / kNvfp4Block))
                            : decode_e8m0(*args.block_scales.at<uint8_t>(row, col / kMxBlock));
    chunk = decode_e2m1_chunk(words.x, words.y, scale);
  } else {
    const uint4 bytes = *reinterpret_cast<const uint4*>(args.codes.at<uint8_t>(row, col));
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    const bool is_int8 = args.recipe != Recipe::e4m3_token;
    const float scale = args.block_scales ? *args.block_scales.at<float>(row, col / kInt8Block) : 1;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const auto byte = static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8));
      chunk[i] = is_int8 ? static_cast<int8_t>(byte) * scale : decode_e4m3(byte);
    }
  }
  args.values.store_chunk(row, col, chunk);
}

}  // namespace

DenseOperand Generic::expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const {
  if (recipe == Recipe::int8_hadamard && !shares_rotation(w, recipe)) return generic::expand_rotated(ctx, w);
  if (w.codes.dtype() == operand) return {w.codes, w.global_scales};
  const bool is_e4m3 = recipe == Recipe::e4m3_token && is_fp4(w.format);
  const int64_t cols = padded_cols(recipe, w.cols);
  DenseOperand expanded{ctx.empty({w.rows, cols}, operand),
                        is_e4m3 ? ctx.empty({w.rows}, DType::f32) : w.global_scales};
  const ExpandArgs args{w.view(), expanded.values, cols, is_e4m3 ? expanded.scales.data<float>() : nullptr,
                        operand == DType::e4m3};
  if (operand == DType::i8) {
    launch(ctx, unpack_chunks, {.blocks_x = ceil_div(w.rows, kThreads / kWarpSize), .threads = kThreads}, args);
  } else if (has_whole_chunks(args.w)) {
    launch(ctx, expand_chunks,
           {.blocks_x = ceil_div(cols, kChunksPerBlock * kChunk),
            .blocks_y = ceil_div(w.rows, kTileRows),
            .threads = kThreads},
           args);
  } else {
    launch(ctx, expand_values, {.blocks_x = w.rows, .threads = kThreads}, args);
  }
  return expanded;
}

DenseOperand generic::widen(Context& ctx, const Prepared& x, int64_t begin, int64_t end, DType operand) {
  const auto rows_of = [&](const Tensor& tensor) { return tensor.slice_rows(begin, end); };
  if (x.values.dtype() == operand) return {rows_of(x.values), rows_of(x.row_scales)};
  const int64_t cols = padded_cols(x.recipe, x.cols);
  DenseOperand wide{ctx.empty({end - begin, cols}, operand), rows_of(x.row_scales)};
  launch(ctx, widen_rows, {.blocks_x = end - begin, .blocks_y = ceil_div(cols, 128 * kChunk), .threads = 128},
         WidenArgs{x.recipe, rows_of(x.values), rows_of(x.block_scales), wide.values, cols});
  return wide;
}

}  // namespace halfbyte::kernels
