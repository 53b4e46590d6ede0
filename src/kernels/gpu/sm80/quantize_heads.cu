// Q and K in int8 for 8-bit attention. Their norm, RoPE and quantisers are one pass, bound by memory.
#include <algorithm>

#include "kernels/attention_recipe.h"
#include "kernels/gpu/head_transform.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/quantized_attention.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kHeadDim = kQuantizedHeadDim;
constexpr int kThreads = 256;
constexpr int kLanesPerHead = kHeadDim / kChunk;
constexpr int kTeams = kThreads / kLanesPerHead;
// Neighbouring teams take neighbouring heads of one row, so they read one run of memory and the same angles.
constexpr int kHeadsPerBlock = 8;
constexpr int kRowsPerBlock = kTeams / kHeadsPerBlock;
constexpr int kPrefetchRows = 384;  // a little more than one wave of blocks, at 56 heads on an H100

struct Operand {
  Rows x;
  int rows, padded_rows, heads;
  int8_t* codes;
  float* scales;

  /// Rows and heads past the end read the last one.
  __device__ Chunk load(int row, int head, int channel) const {
    return load_bf16_chunk(x.at<uint16_t>(min(row, rows - 1), min(head, heads - 1) * kHeadDim + channel));
  }

  __device__ void store(const Chunk& chunk, int row, int head, int channel, int scale_slot, float scale_factor) const {
    const Int8Scale scale(reduce_lanes<Amax>(amax_of(chunk), kLanesPerHead));
    if (row >= padded_rows || head >= heads) return;
    const int64_t first = int64_t{head} * padded_rows;
    *reinterpret_cast<uint4*>(codes + (first + row) * kHeadDim + channel) =
        row < rows ? encode_int8_chunk(chunk, scale) : uint4{};
    if (channel == 0) scales[first + scale_slot] = scale.scale * scale_factor;
  }
};

struct QuantizeArgs {
  Operand q, k;
  float* k_means;
  HeadTransformView transform;
};

/// One chunk of q and of k, transformed, and rounded as `transform_heads` would store them.
struct Chunks {
  Chunk q, k;

  __device__ __forceinline__ Chunks(const QuantizeArgs& args, int row, int head, int channel)
      : q(args.q.load(row, head, channel)), k(args.k.load(row, head, channel)) {
    args.transform.apply(q, k, min(row, args.k.rows - 1), channel);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) q[i] = DeviceRoundToBf16{}(q[i]), k[i] = DeviceRoundToBf16{}(k[i]);
  }
};

__global__ void __launch_bounds__(kThreads) sample_key_means(const __grid_constant__ QuantizeArgs args) {
  __shared__ float sums[kTeams][kHeadDim];
  await_earlier_kernels();
  const int channel = threadIdx.x % kLanesPerHead * kChunk;
  const int team = threadIdx.x / kLanesPerHead;
  const auto samples = static_cast<int>(sample_count(args.k.rows));
  Chunk sum{};
#pragma unroll 4
  for (int sample = team; sample < kMeanSamples; sample += kTeams) {
    const auto row = static_cast<int>(sampled_row(sample, args.k.rows));
    const Chunk chunk = Chunks(args, row, blockIdx.x, channel).k;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum[i] += sample < samples ? chunk[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sums[team][channel + i] = sum[i];
  __syncthreads();
  if (threadIdx.x >= kHeadDim) return;
  float total = 0;
  for (int other = 0; other < kTeams; ++other) total += sums[other][threadIdx.x];
  args.k_means[blockIdx.x * kHeadDim + threadIdx.x] = total / samples;
}

__global__ void __launch_bounds__(kThreads, 4) quantize_queries_and_keys(const __grid_constant__ QuantizeArgs args) {
  await_earlier_kernels();
  const int head_groups = (args.q.heads + kHeadsPerBlock - 1) / kHeadsPerBlock;
  const int channel = threadIdx.x % kLanesPerHead * kChunk;
  const int team = threadIdx.x / kLanesPerHead;
  const int row = blockIdx.x / head_groups * kRowsPerBlock + team / kHeadsPerBlock;
  const int head = blockIdx.x % head_groups * kHeadsPerBlock + team % kHeadsPerBlock;
  const int later_row = min(row + kPrefetchRows, min(args.q.rows, args.k.rows) - 1);
  if (head < args.k.heads) {
    prefetch_to_l2(args.q.x.at<uint16_t>(later_row, head * kHeadDim + channel));
    prefetch_to_l2(args.k.x.at<uint16_t>(later_row, head * kHeadDim + channel));
    if (channel < args.transform.pairs * 2)
      prefetch_to_l2(args.transform.rotation + int64_t{later_row} * args.transform.pairs * 2 + channel);
  }
  auto [q, k] = Chunks(args, row, head, channel);
  args.q.store(q, row, head, channel, row, 1);
  const Chunk mean = load_f32_chunk(args.k_means + min(head, args.k.heads - 1) * kHeadDim + channel);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) k[i] -= mean[i];
  args.k.store(k, row, head, channel, key_slot(row), kKeyScaleFactor);
}

Operand allocate(Context& ctx, const Tensor& x, HeadMatrix& codes, Tensor& scales) {
  const int64_t heads = x.cols() / kHeadDim;
  const int64_t padded_rows = round_up(x.rows(), kKeyTile);
  codes = {ctx.empty({heads * padded_rows, kHeadDim}, DType::i8), padded_rows, 0};
  scales = ctx.empty({heads, padded_rows}, DType::f32);
  return {x,
          static_cast<int>(x.rows()),
          static_cast<int>(padded_rows),
          static_cast<int>(heads),
          codes.values.data<int8_t>(),
          scales.data<float>()};
}

}  // namespace

AttentionOperands quantize_heads(Context& ctx, const Kernels& kernels, const Heads& given,
                                 const HeadTransform& transform, AttentionMode mode) {
  const Heads heads{aligned(ctx, given.q), aligned(ctx, given.k), aligned(ctx, given.v), given.head_dim};
  const bool fuses_transform = HeadTransformView::fits(heads, transform);
  if (!fuses_transform && !transform.is_identity()) kernels.transform_heads(ctx, heads, transform);
  AttentionOperands out{.v = {heads.v, 0, 2 * kHeadDim}};
  const Tensor k_means = ctx.empty({heads.k.cols()}, DType::f32);
  const QuantizeArgs args{allocate(ctx, heads.q, out.q, out.q_scales),
                          allocate(ctx, heads.k, out.k, out.k_scales),
                          k_means.data<float>(),
                          {fuses_transform ? transform : HeadTransform{}, kHeadDim}};
  const int64_t row_groups = std::max(args.q.padded_rows, args.k.padded_rows) / kRowsPerBlock;
  launch(ctx, sample_key_means, {.blocks_x = args.k.heads, .threads = kThreads}, args);
  launch(ctx, quantize_queries_and_keys,
         {.blocks_x = row_groups * ceil_div(args.q.heads, kHeadsPerBlock), .threads = kThreads}, args);
  if (mode == AttentionMode::int8_fp8) quantize_values(ctx, heads.v, out);
  return out;
}

}  // namespace halfbyte::kernels::sm80
