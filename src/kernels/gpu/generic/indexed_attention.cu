// Sparse attention and the indexer's scores for any size and format, without tensor cores. A warp takes one head, and
// the warps of a block share the stored rows that they decode.
#include "kernels/gpu/generic/generic.h"

#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/indexed_formulas.h"

namespace halfbyte::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = 2 * kWarps;  // decoded at a time
constexpr int kKeysPerScoringBlock = 64;

extern __shared__ float head_values[];

struct TurnView {
  bool normalizes;
  float eps;
  const float2* rotation;
  int pairs;
  bool inverse;

  TurnView(const HeadTurn& turn)
      : normalizes(turn.normalizes),
        eps(turn.eps),
        rotation(turn.rotation.data<float2>()),
        pairs(static_cast<int>(turn.rotation.cols() / 2)),
        inverse(turn.inverse) {}

  /// Calls `use(col, value)` for this lane's columns of the turned head whose values `load(col)` gives.
  template <class Load, class Use>
  __device__ void apply(int64_t row, int width, const Load& load, const Use& use) const {
    const int lane = threadIdx.x % kWarpSize;
    float squares = 0;
    for (int col = lane; normalizes && col < width; col += kWarpSize) squares = fmaf(load(col), load(col), squares);
    const float scale = normalizes ? 1 / sqrtf(reduce_lanes<Sum>(squares) / width + eps) : 1;
    const int plain = width - 2 * pairs;
    for (int col = lane; col < width; col += kWarpSize) {
      float value = load(col) * scale;
      if (const int turned = col - plain; turned >= 0) {
        const float2 angle = rotation[row * pairs + turned / 2];
        value = turn_value(value, load(plain + (turned ^ 1)) * scale, turned % 2 == 1, angle.x,
                           inverse ? -angle.y : angle.y);
      }
      use(col, value);
    }
  }
};

__device__ __forceinline__ float warp_dot(const float* a, const float* b, int width) {
  float sum = 0;
  for (int col = threadIdx.x % kWarpSize; col < width; col += kWarpSize) sum = fmaf(a[col], b[col], sum);
  return reduce_lanes<Sum>(sum);
}

/// Decodes entries `first` onwards into `keys`, and notes which exist. All threads call it.
__device__ void decode_keys(const ListView& list, int64_t query, Span span, int first, float* keys,
                            bool (&exists)[kKeys]) {
  const int width = list.pages.width;
  __syncthreads();
  for (int key = threadIdx.x / kWarpSize; key < kKeys; key += kWarps) {
    const int row = first + key < list.entries(span) ? list.row(span, list.index(query, first + key)) : -1;
    for (int col = threadIdx.x % kWarpSize; col < width; col += kWarpSize)
      keys[key * width + col] = row < 0 ? 0 : list.pages.load(row, col);
    if (threadIdx.x % kWarpSize == 0) exists[key] = row >= 0;
  }
  __syncthreads();
}

struct TurnArgs {
  Rows x;
  Rows out;
  TurnView turn;
  int width;
  int heads;
};

__global__ void __launch_bounds__(kThreads) turn_each_head(const TurnArgs args) {
  await_earlier_kernels();
  const int head = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  if (head >= args.heads) return;
  const int64_t row = blockIdx.x, first = int64_t{head} * args.width;
  args.turn.apply(
      row, args.width, [&](int col) { return args.x.load(row, first + col); },
      [&](int col, float value) { args.out.store(row, first + col, value); });
}

struct ScoreArgs {
  Rows q;
  Rows weights;
  TurnView turn;
  ListView keys;
  Rows scores;
  int heads;
  int too_few;
  float scale;
};

__global__ void __launch_bounds__(kThreads) score_gathered_keys(const ScoreArgs args) {
  __shared__ bool exists[kKeys];
  __shared__ float partials[kWarps][kKeys];
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int width = args.keys.pages.width, warp = threadIdx.x / kWarpSize;
  const Span span = args.keys.span(row);
  const int count = args.keys.entries(span);
  if (count <= args.too_few) return;
  float* keys = head_values;
  float* q = keys + (kKeys + warp) * width;
  const int end = min(count, static_cast<int>(blockIdx.y + 1) * kKeysPerScoringBlock);
  for (int first = blockIdx.y * kKeysPerScoringBlock; first < end; first += kKeys) {
    decode_keys(args.keys, row, span, first, keys, exists);
    float sums[kKeys] = {};
    for (int head = warp; head < args.heads; head += kWarps) {
      args.turn.apply(
          row, width, [&](int col) { return args.q.load(row, head * width + col); },
          [&](int col, float value) { q[col] = value; });
      const float weight = args.weights.load(row, head);
#pragma unroll
      for (int key = 0; key < kKeys; ++key)
        sums[key] = fmaf(weight, fmaxf(warp_dot(q, keys + key * width, width), 0), sums[key]);
    }
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      if (threadIdx.x % kWarpSize == 0) partials[warp][key] = sums[key];
    }
    __syncthreads();
    if (const int key = threadIdx.x; key < kKeys && first + key < end) {
      float score = 0;
      for (int part = 0; part < kWarps; ++part) score += partials[part][key];
      args.scores.store(row, first + key, score * args.scale);
    }
  }
}

struct AttendArgs {
  Rows q;
  Rows out;
  TurnView turn;
  TurnView turn_back;
  ListView lists[2];
  const float* sinks;
  int heads;
};

__global__ void __launch_bounds__(kThreads) attend_gathered_rows(const __grid_constant__ AttendArgs args) {
  __shared__ bool exists[kKeys];
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int width = args.lists[0].pages.width, warp = threadIdx.x / kWarpSize;
  const int wanted_head = blockIdx.y * kWarps + warp;
  const int head = min(wanted_head, args.heads - 1);
  float* keys = head_values;
  float* q = keys + (kKeys + 2 * warp) * width;
  float* sums = q + width;
  args.turn.apply(
      row, width, [&](int col) { return args.q.load(row, int64_t{head} * width + col); },
      [&](int col, float value) { q[col] = value / sqrtf(width), sums[col] = 0; });

  constexpr float kLowest = -3e38F;
  float largest = fmaxf(args.sinks[head], kLowest), total = 1;
  for (const ListView& list : args.lists) {
    const Span span = list.span(row);
    for (int first = 0; first < list.entries(span); first += kKeys) {
      decode_keys(list, row, span, first, keys, exists);
      float weights[kKeys];
      const float before = largest;
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        weights[key] = exists[key] ? warp_dot(q, keys + key * width, width) : -INFINITY;
        largest = fmaxf(largest, weights[key]);
      }
      const float factor = expf(before - largest);
      total *= factor;
#pragma unroll
      for (float& weight : weights) total += weight = expf(weight - largest);
      for (int col = threadIdx.x % kWarpSize; col < width; col += kWarpSize) {
        float sum = sums[col] * factor;
#pragma unroll
        for (int key = 0; key < kKeys; ++key) sum = fmaf(weights[key], keys[key * width + col], sum);
        sums[col] = sum;
      }
    }
  }
  __syncthreads();
  if (head != wanted_head) return;
  args.turn_back.apply(
      row, width, [&](int col) { return sums[col] / total; },
      [&](int col, float value) { args.out.store(row, int64_t{head} * width + col, value); });
}

int bytes_of_heads(int64_t count, int64_t width) { return static_cast<int>(count * width * sizeof(float)); }

}  // namespace

void Generic::turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn, const Tensor& out) const {
  const int64_t heads = x.cols() / width;
  launch(ctx, turn_each_head, {.blocks_x = x.rows(), .blocks_y = ceil_div(heads, kWarps), .threads = kThreads},
         TurnArgs{x, out, turn, static_cast<int>(width), static_cast<int>(heads)});
}

void Generic::score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const {
  ctx.note_use("generic.indexer");
  launch(ctx, score_gathered_keys,
         {.blocks_x = scores.rows(),
          .blocks_y = ceil_div(scores.cols(), kKeysPerScoringBlock),
          .threads = kThreads,
          .shared_bytes = bytes_of_heads(kKeys + kWarps, query.keys.rows.format.width)},
         ScoreArgs{query.q, query.weights, HeadTurn{.rotation = query.rotation}, query.keys, scores,
                   static_cast<int>(query.weights.cols()), static_cast<int>(too_few), index_scale(query)});
}

void Generic::indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const {
  ctx.note_use("generic.sparse_attention");
  launch(ctx, attend_gathered_rows,
         {.blocks_x = out.rows(),
          .blocks_y = ceil_div(attention.heads(), kWarps),
          .threads = kThreads,
          .shared_bytes = bytes_of_heads(kKeys + 2 * kWarps, attention.width())},
         AttendArgs{attention.q,
                    out,
                    attention.turn,
                    HeadTurn{.rotation = attention.out_rotation, .inverse = true},
                    {attention.lists[0], attention.lists[1]},
                    attention.sinks.data<float>(),
                    static_cast<int>(attention.heads())});
}

}  // namespace halfbyte::kernels
