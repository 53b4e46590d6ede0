// The operands of 8-bit attention. The norm, RoPE and the quantisers of q and k are one pass, bound by memory.
#include <algorithm>

#include "kernels/attention_recipe.h"
#include "kernels/gpu/head_transform.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerHead = kHeadDim / kChunk;
constexpr int kRowsAtOnce = kThreads / kLanesPerHead;
constexpr int kHeadsPerBlock = 4;  // they share the rows' angles in L1
constexpr int kAmaxRows = 64;

/// q, k or v.
struct Operand {
  Rows x;
  int rows, padded_rows, heads;
  uint8_t* codes;
  float* scales;  ///< for v, each channel's amax
  float* means;   ///< null for q
};

struct QuantizeArgs {
  Operand q, k, v;
  HeadTransformView transform;
  bool keys_share_scales;
};

__device__ __forceinline__ Chunk load_head(const Operand& operand, int row, int head, int channel) {
  return load_bf16_chunk(operand.x.at<uint16_t>(row, head * kHeadDim + channel));
}

// Rounded as `transform_heads` would store it.
__device__ __forceinline__ Chunk transformed(const QuantizeArgs& args, const Chunk& chunk, const float* gain, int row,
                                             int channel) {
  Chunk result = args.transform.apply(chunk, gain, row, channel);
#pragma unroll
  for (float& value : result.values) value = DeviceRoundToBf16{}(value);
  return result;
}

// A block takes one head of k, or of v if its y is 1.
__global__ void __launch_bounds__(kThreads) sample_means(const __grid_constant__ QuantizeArgs args) {
  __shared__ float sums[kRowsAtOnce][kHeadDim];
  await_earlier_kernels();
  const bool is_key = blockIdx.y == 0;
  const Operand& operand = is_key ? args.k : args.v;
  const int channel = threadIdx.x % kLanesPerHead * kChunk;
  const int team = threadIdx.x / kLanesPerHead;
  const auto samples = static_cast<int>(sample_count(operand.rows));
  Chunk sum{};
#pragma unroll 4
  for (int sample = team; sample < kMeanSamples; sample += kRowsAtOnce) {
    const auto row = static_cast<int>(sampled_row(min(sample, samples - 1), operand.rows));
    Chunk chunk = load_head(operand, row, blockIdx.x, channel);
    if (is_key) chunk = transformed(args, chunk, args.transform.k_gain, row, channel);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum[i] += sample < samples ? chunk[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sums[team][channel + i] = sum[i];
  __syncthreads();
  if (threadIdx.x >= kHeadDim) return;
  float total = 0;
  for (int other = 0; other < kRowsAtOnce; ++other) total += sums[other][threadIdx.x];
  operand.means[blockIdx.x * kHeadDim + threadIdx.x] = total / samples;
  if (!is_key) operand.scales[blockIdx.x * kHeadDim + threadIdx.x] = 0;
}

// A block takes the 32 rows of one class of one tile, in a few heads of q, or of k if its z is 1.
__global__ void __launch_bounds__(kThreads) quantize_queries_and_keys(const __grid_constant__ QuantizeArgs args) {
  static_assert(kRowsAtOnce * 4 == kKeyTile);
  await_earlier_kernels();
  const bool is_key = blockIdx.z == 1;
  const Operand& operand = is_key ? args.k : args.q;
  const int channel = threadIdx.x % kLanesPerHead * kChunk;
  const int team = threadIdx.x / kLanesPerHead;
  const int row = blockIdx.y / 4 * kKeyTile + team / 2 * 8 + blockIdx.y % 4 * 2 + team % 2;
  const int source_row = min(row, operand.rows - 1);
  const int first_head = blockIdx.x * kHeadsPerBlock;
  const int end_head = min(operand.heads, first_head + kHeadsPerBlock);
  if (row >= operand.padded_rows) return;
  for (int head = first_head + 1; head < end_head; ++head)
    prefetch_to_l2(operand.x.at<uint16_t>(source_row, head * kHeadDim + channel));
  for (int head = first_head; head < end_head; ++head) {
    Chunk chunk = transformed(args, load_head(operand, source_row, head, channel),
                              is_key ? args.transform.k_gain : args.transform.q_gain, source_row, channel);
    if (is_key) {
      const Chunk mean = load_f32_chunk(operand.means + head * kHeadDim + channel);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk[i] -= mean[i];
    }
    if (row >= operand.rows) chunk = {};
    float amax = amax_of(chunk);
    if (is_key && args.keys_share_scales) {
      amax = reduce_block<Amax>(amax);
      __syncthreads();
    } else {
      amax = reduce_lanes<Amax>(amax, kLanesPerHead);
    }
    const Int8Scale scale(amax);
    const int64_t head_row = int64_t{head} * operand.padded_rows;
    *reinterpret_cast<uint4*>(operand.codes + (head_row + row) * kHeadDim + channel) = encode_int8_chunk(chunk, scale);
    if (channel == 0) operand.scales[head_row + (is_key ? key_slot(row) : row)] = scale.scale;
  }
}

// Sizes order as their bits do, and an integer maximum is the same in any order.
__global__ void measure_values(const __grid_constant__ Operand v) {
  await_earlier_kernels();
  const int col = (blockIdx.x * blockDim.x + threadIdx.x) * kChunk;
  if (col >= v.heads * kHeadDim) return;
  const Chunk mean = load_f32_chunk(v.means + col);
  Chunk amax{};
#pragma unroll 4
  for (int offset = 0; offset < kAmaxRows; ++offset) {
    const Chunk chunk = load_head(v, min(static_cast<int>(blockIdx.y) * kAmaxRows + offset, v.rows - 1), 0, col);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) amax[i] = device_grow_amax(amax[i], chunk[i] - mean[i]);
  }
  const Chunk known = load_f32_chunk(v.scales + col);  // may be stale, which only costs an atomic
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (to_bits(amax[i]) > to_bits(known[i]))
      atomicMax(reinterpret_cast<uint32_t*>(v.scales + col + i), to_bits(amax[i]));
  }
}

// A block transposes one tile of one head; a thread takes 16 keys of 4 channels.
__global__ void __launch_bounds__(kThreads) quantize_values(const __grid_constant__ Operand v) {
  __shared__ uint4 tile[kHeadDim][kKeyTile / 16];
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize;
  const int run = threadIdx.x / kWarpSize;
  const int col = blockIdx.x * kHeadDim + lane * 4;
  const int first_key = blockIdx.y * kKeyTile + run * 16;
  uint2 keys[16];
#pragma unroll
  for (int j = 0; j < 16; ++j)
    keys[j] = *reinterpret_cast<const uint2*>(v.x.at<uint16_t>(min(first_key + j, v.rows - 1), col));
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const float mean = v.means[col + c];
    Chunk slots;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const uint32_t pair = c < 2 ? keys[j].x : keys[j].y;
      slots[key_slot(j)] = first_key + j < v.rows ? (c % 2 == 0 ? low_bf16(pair) : high_bf16(pair)) - mean : 0;
    }
    tile[lane * 4 + c][run ^ lane % 8] = encode_e4m3_chunk(slots, E4m3Scale(v.scales[col + c]).inverse);
  }
  __syncthreads();
  auto* target =
      reinterpret_cast<uint4*>(v.codes + (int64_t{blockIdx.x} * v.padded_rows + blockIdx.y * kKeyTile) * kHeadDim);
  for (int i = threadIdx.x; i < kHeadDim * 8; i += kThreads) target[i] = tile[i / 8][i % 8 ^ i / 32 % 8];
}

HeadMatrix allocate_codes(Context& ctx, const Tensor& x, DType dtype) {
  const int64_t padded_rows = round_up(x.rows(), kKeyTile);
  return {ctx.empty({x.cols() / kHeadDim * padded_rows, kHeadDim}, dtype), padded_rows, 0};
}

Operand operand_of(const Tensor& x, const HeadMatrix& codes, const Tensor& scales, const Tensor& means) {
  return {x,
          static_cast<int>(x.rows()),
          static_cast<int>(codes.head_rows),
          static_cast<int>(x.cols() / kHeadDim),
          codes.values.data<uint8_t>(),
          scales.data<float>(),
          means.data<float>()};
}

}  // namespace

bool can_fuse_transform(const Heads& heads, const HeadTransform& transform) {
  return HeadTransformView::fits(heads, transform);
}

AttentionOperands quantize_heads(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode) {
  static_assert(kKeyTile == kHeadDim, "a transposed tile of V has as many rows as a tile of K");
  const bool is_fp8 = mode == AttentionMode::int8_fp8;
  AttentionOperands out{allocate_codes(ctx, heads.q, DType::i8), allocate_codes(ctx, heads.k, DType::i8),
                        is_fp8 ? allocate_codes(ctx, heads.v, DType::e4m3) : HeadMatrix{heads.v, 0, 2 * kHeadDim}};
  out.q_scales = ctx.empty({heads.query_heads(), out.q.head_rows}, DType::f32);
  out.k_scales = ctx.empty({heads.key_heads(), out.k.head_rows}, DType::f32);
  const Tensor k_means = ctx.empty({heads.k.cols()}, DType::f32);
  if (is_fp8) {
    out.v_means = ctx.empty({heads.v.cols()}, DType::f32);
    out.v_amax = ctx.empty({heads.v.cols()}, DType::f32);
  }
  const QuantizeArgs args{operand_of(heads.q, out.q, out.q_scales, {}),
                          operand_of(heads.k, out.k, out.k_scales, k_means),
                          operand_of(heads.v, out.v, out.v_amax, out.v_means),
                          {transform, kHeadDim},
                          is_fp8};
  launch(ctx, sample_means, {.blocks_x = args.k.heads, .blocks_y = is_fp8 ? 2 : 1, .threads = kThreads}, args);
  launch(ctx, quantize_queries_and_keys,
         {.blocks_x = ceil_div(args.q.heads, kHeadsPerBlock),
          .blocks_y = std::max(args.q.padded_rows, args.k.padded_rows) / kRowsAtOnce,
          .blocks_z = 2,
          .threads = kThreads},
         args);
  if (is_fp8) {
    launch(ctx, measure_values,
           {.blocks_x = ceil_div(heads.v.cols(), 64 * kChunk),
            .blocks_y = ceil_div(args.v.rows, kAmaxRows),
            .threads = 64},
           args.v);
    launch(ctx, quantize_values,
           {.blocks_x = args.v.heads, .blocks_y = args.v.padded_rows / kKeyTile, .threads = kThreads}, args.v);
  }
  return out;
}

}  // namespace halfbyte::kernels::sm90
