// Q and K in int8 for 8-bit attention. Their norm, RoPE and quantisers are one pass, bound by memory.
#include <algorithm>
#include <utility>

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/score_rounding.cuh"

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
  int rows, padded_rows, heads;
  int8_t* codes;
  float* scales;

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
  ScoreInputs inputs;
  ScoreBalance balance;
  Operand q, k;
};

struct SampleArgs {
  ScoreInputs inputs;
  ScoreBalance balance;
};

__global__ void __launch_bounds__(kThreads) sample_balance(const __grid_constant__ SampleArgs args) {
  __shared__ float sums[kTeams][kHeadDim];
  await_earlier_kernels();
  const ScoreInputs& inputs = args.inputs;
  const int channel = threadIdx.x % kLanesPerHead * kChunk;
  const int team = threadIdx.x / kLanesPerHead;
  Chunk k_sums{}, k_squares{}, q_squares{};
#pragma unroll 2
  for (int sample = team; sample < kMeanSamples; sample += kTeams) {
    const auto [q, k] =
        inputs.load(sampled_row(sample, inputs.queries), sampled_row(sample, inputs.keys),
                    blockIdx.x * inputs.heads_per_key + sample % inputs.heads_per_key, blockIdx.x, channel);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) k_sums[i] += k[i], k_squares[i] += k[i] * k[i], q_squares[i] += q[i] * q[i];
  }
  const int own = threadIdx.x % kHeadDim;
  const auto over_samples = [&](const Chunk& chunk) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sums[team][channel + i] = chunk[i];
    __syncthreads();
    float total = 0;
    for (int other = 0; other < kTeams; ++other) total += sums[other][own];
    return total / kMeanSamples;
  };
  const auto share = [](float square) { return square / (reduce_block<Sum>(square) / kThreads); };
  const float mean = over_samples(k_sums);
  const float k_share = share(fmaxf(0, over_samples(k_squares) - mean * mean));
  const float balance = channel_balance(share(over_samples(q_squares)), k_share);
  if (threadIdx.x < kHeadDim) args.balance.set(blockIdx.x, own, mean, balance);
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
    prefetch_to_l2(args.inputs.q.at<uint16_t>(later_row, head * kHeadDim + channel));
    prefetch_to_l2(args.inputs.k.at<uint16_t>(later_row, head * kHeadDim + channel));
    if (channel < args.inputs.transform.pairs * 2)
      prefetch_to_l2(args.inputs.transform.rotation + int64_t{later_row} * args.inputs.transform.pairs * 2 + channel);
  }
  // Rows and heads past the end read the last one.
  const int q_head = min(head, args.q.heads - 1), k_head = min(head, args.k.heads - 1);
  auto [q, k] = args.inputs.load(min(row, args.q.rows - 1), min(row, args.k.rows - 1), q_head, k_head, channel);
  args.balance.apply_to_query(q, q_head / args.inputs.heads_per_key, channel);
  args.q.store(q, row, head, channel, row, 1);
  args.balance.apply_to_key(k, k_head, channel);
  args.k.store(k, row, head, channel, key_slot(row), kKeyScaleFactor);
}

Operand allocate(Context& ctx, const Tensor& x, HeadMatrix& codes, Tensor& scales) {
  const int64_t heads = x.cols() / kHeadDim;
  const int64_t padded_rows = round_up(x.rows(), kKeyTile);
  codes = {ctx.empty({heads * padded_rows, kHeadDim}, DType::i8), padded_rows, 0};
  scales = ctx.empty({heads, padded_rows}, DType::f32);
  return {static_cast<int>(x.rows()), static_cast<int>(padded_rows), static_cast<int>(heads),
          codes.values.data<int8_t>(), scales.data<float>()};
}

}  // namespace

Heads fuse_transform(Context& ctx, const Heads& given, HeadTransform& transform, bool may_fuse) {
  const Heads heads{aligned(ctx, given.q), aligned(ctx, given.k), aligned(ctx, given.v), given.head_dim};
  if (transform.is_identity() || (may_fuse && HeadTransformView::fits(heads, transform))) return heads;
  backend(ctx).transform_heads(ctx, heads, std::exchange(transform, {}));
  return heads;
}

Tensor sample_score_balance(Context& ctx, const Heads& heads, const HeadTransform& transform) {
  const Tensor table = ctx.empty({heads.key_heads(), ScoreBalance::kVectors, kHeadDim}, DType::f32);
  launch(ctx, sample_balance, {.blocks_x = heads.key_heads(), .threads = kThreads},
         {{heads, transform}, {table.data<float>()}});
  return table;
}

AttentionOperands quantize_heads(Context& ctx, const Heads& given, const HeadTransform& given_transform,
                                 AttentionMode mode) {
  HeadTransform transform = given_transform;
  const Heads heads = fuse_transform(ctx, given, transform);
  AttentionOperands out{.v = {heads.v, 0, 2 * kHeadDim}};
  const Tensor balance = sample_score_balance(ctx, heads, transform);
  const QuantizeArgs args{{heads, transform},
                          {balance.data<float>()},
                          allocate(ctx, heads.q, out.q, out.q_scales),
                          allocate(ctx, heads.k, out.k, out.k_scales)};
  const int64_t row_groups = std::max(args.q.padded_rows, args.k.padded_rows) / kRowsPerBlock;
  launch(ctx, quantize_queries_and_keys,
         {.blocks_x = row_groups * ceil_div(args.q.heads, kHeadsPerBlock), .threads = kThreads}, args);
  if (mode == AttentionMode::int8_fp8) quantize_values(ctx, heads.v, out);
  return out;
}

}  // namespace halfbyte::kernels::sm80
