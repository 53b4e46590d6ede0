// V in E4M3 for 8-bit attention: one pass measures each channel, and one rounds and transposes. Bound by memory.
#include "kernels/attention_recipe.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/quantized_attention.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kHeadDim = kQuantizedHeadDim;
// A block takes one head; a thread takes 4 channels of the runs of 16 keys that fall to its warp.
constexpr int kWarps = kKeyTile / 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTilesPerMeasure = 4;

struct ValueArgs {
  Rows v;
  int rows, cols, padded_rows, parts;
  float2* part_measures;  ///< [parts, cols] of sum and amax
  float *means, *scales;
  unsigned long long* code_sums;
  uint8_t* codes;
};

/// A thread's 16 keys of one tile, with zeros past the last.
struct Run {
  uint2 keys[16];
  int valid;

  __device__ Run(const ValueArgs& args, int tile) {
    const int first = tile * kKeyTile + threadIdx.x / kWarpSize * 16;
    valid = args.rows - first;
#pragma unroll
    for (int j = 0; j < 16; ++j)
      keys[j] = j < valid ? *args.v.at<uint2>(first + j, blockIdx.x * kWarpSize + threadIdx.x % kWarpSize) : uint2{};
  }

  __device__ float value(int key, int channel) const {
    const uint32_t pair = channel < 2 ? keys[key].x : keys[key].y;
    return channel % 2 == 0 ? low_bf16(pair) : high_bf16(pair);
  }
};

__device__ float2 join(float2 a, float2 b) { return make_float2(a.x + b.x, device_grow_amax(a.y, b.y)); }

__global__ void __launch_bounds__(kThreads) measure_parts(const __grid_constant__ ValueArgs args) {
  __shared__ float2 measures[kWarps][kHeadDim];
  await_earlier_kernels();
  float2 own[4] = {};
#pragma unroll 1
  for (int tile = 0; tile < kTilesPerMeasure; ++tile) {
    const Run run(args, blockIdx.y * kTilesPerMeasure + tile);
#pragma unroll
    for (int i = 0; i < 64; ++i)
      own[i % 4] = join(own[i % 4], make_float2(run.value(i / 4, i % 4), run.value(i / 4, i % 4)));
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) measures[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * 4 + c] = own[c];
  __syncthreads();
  if (threadIdx.x >= kHeadDim) return;
  float2 all{};
  for (int warp = 0; warp < kWarps; ++warp) all = join(all, measures[warp][threadIdx.x]);
  args.part_measures[blockIdx.y * args.cols + blockIdx.x * kHeadDim + threadIdx.x] = all;
}

__global__ void join_parts(const __grid_constant__ ValueArgs args) {
  await_earlier_kernels();
  const int col = blockIdx.x * kHeadDim + threadIdx.x;
  float2 all{};
#pragma unroll 16
  for (int part = 0; part < args.parts; ++part) all = join(all, args.part_measures[part * args.cols + col]);
  const float mean = all.x / args.rows;
  args.means[col] = mean;
  args.scales[col] = E4m3Scale(all.y + fabsf(mean)).scale;
}

/// In units of 2^-9. Sixteen codes sum exactly in f32.
__device__ int sum_of_codes(const uint4& codes) {
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    __nv_fp8x4_e4m3 four;
    four.__x = words[i];
    const auto values = static_cast<float4>(four);
    sum += (values.x + values.y) + (values.z + values.w);
  }
  return static_cast<int>(sum * 0x1p9F);
}

// The codes are summed as integers, which gives the same total in any order.
__global__ void __launch_bounds__(kThreads, 4) round_and_transpose(const __grid_constant__ ValueArgs args) {
  __shared__ uint4 tile[kHeadDim][kWarps];
  __shared__ int code_sums[kWarps][kHeadDim];
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const Run run(args, blockIdx.y);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int col = blockIdx.x * kHeadDim + lane * 4 + c;
    const float mean = args.means[col];
    Chunk slots;
#pragma unroll
    for (int j = 0; j < 16; ++j) slots[key_slot(j)] = j < run.valid ? run.value(j, c) - mean : 0;
    const uint4 codes = encode_e4m3_chunk(slots, 1 / args.scales[col]);
    tile[lane * 4 + c][warp ^ lane % 8] = codes;
    code_sums[warp][lane * 4 + c] = sum_of_codes(codes);
  }
  __syncthreads();
  auto* target = reinterpret_cast<uint4*>(args.codes +
                                          (int64_t{blockIdx.x} * args.padded_rows + blockIdx.y * kKeyTile) * kHeadDim);
  for (int i = threadIdx.x; i < kHeadDim * kWarps; i += kThreads)
    target[i] = tile[i / kWarps][i % kWarps ^ i / kWarps / 4 % 8];
  if (threadIdx.x >= kHeadDim) return;
  long long sum = 0;
  for (int other = 0; other < kWarps; ++other) sum += code_sums[other][threadIdx.x];
  atomicAdd(args.code_sums + blockIdx.x * kHeadDim + threadIdx.x, static_cast<unsigned long long>(sum));
}

ValueArgs args_of(const Tensor& v, const ValueRange& range) {
  return {.v = v,
          .rows = static_cast<int>(v.rows()),
          .cols = static_cast<int>(v.cols()),
          .padded_rows = static_cast<int>(round_up(v.rows(), kKeyTile)),
          .means = range.means.data<float>(),
          .scales = range.scales.data<float>()};
}

}  // namespace

ValueRange measure_values(Context& ctx, const Tensor& v) {
  const int64_t heads = v.cols() / kHeadDim;
  const int64_t parts = ceil_div(v.rows(), kKeyTile * kTilesPerMeasure);
  const ValueRange range{ctx.empty({v.cols()}, DType::f32), ctx.empty({v.cols()}, DType::f32)};
  const Tensor part_measures = ctx.empty({parts, v.cols(), 2}, DType::f32);
  ValueArgs args = args_of(v, range);
  args.parts = static_cast<int>(parts);
  args.part_measures = part_measures.data<float2>();
  launch(ctx, measure_parts, {.blocks_x = heads, .blocks_y = parts, .threads = kThreads}, args);
  launch(ctx, join_parts, {.blocks_x = heads, .threads = kHeadDim}, args);
  return range;
}

void quantize_values(Context& ctx, const Tensor& v, AttentionOperands& operands) {
  static_assert(kKeyTile == kHeadDim, "a transposed tile of V has as many rows as a tile of K");
  const int64_t heads = v.cols() / kHeadDim;
  const int64_t tiles = ceil_div(v.rows(), kKeyTile);
  operands.v = {ctx.empty({heads * tiles * kHeadDim, kKeyTile}, DType::e4m3), tiles * kHeadDim, 0};
  operands.v_sums = ctx.empty({v.cols()}, DType::i64);
  ctx.fill_zero(operands.v_sums);
  operands.v_range = measure_values(ctx, v);
  ValueArgs args = args_of(v, operands.v_range);
  args.code_sums = operands.v_sums.data<unsigned long long>();
  args.codes = operands.v.values.data<uint8_t>();
  launch(ctx, round_and_transpose, {.blocks_x = heads, .blocks_y = tiles, .threads = kThreads}, args);
}

}  // namespace halfbyte::kernels::sm80
