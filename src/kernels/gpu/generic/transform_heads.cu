// The norm and RoPE of q and k, in place or on their way to a cache. Bound by memory.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/halves.cuh"
#include "kernels/gpu/head_transform.cuh"
#include "kernels/gpu/launch.h"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;

struct TransformArgs {
  Rows q, k;
  int q_cols, k_cols;
  HeadTransformView transform;
  // With a cache, k goes there and not back to its place.
  Rows v{}, cached_keys{}, cached_values{};
  const int32_t* sequences = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* first_slots = nullptr;
};

TransformArgs args_of(const Heads& heads, const HeadTransform& transform) {
  return {heads.q,
          heads.k,
          static_cast<int>(heads.q.cols()),
          static_cast<int>(heads.k.cols()),
          {transform, heads.head_dim}};
}

__device__ __forceinline__ Chunk load_f16_chunk(const Rows& x, int64_t row, int col) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; i += 8) load_halves<DType::f16, 8>(x.at<uint16_t>(row, col + i), chunk.values + i);
  return chunk;
}

__device__ __forceinline__ void store_f16_chunk(const Rows& x, int64_t row, int col, const Chunk& chunk) {
#pragma unroll
  for (int i = 0; i < kChunk; i += 8) store_halves<DType::f16, 8>(chunk.values + i, x.at<uint16_t>(row, col + i));
}

// A thread takes the same chunk of q and of k, so that both loads are in flight together. Rows of f16 have no cache.
template <bool kIsF16>
__global__ void __launch_bounds__(kThreads) transform_chunks(const TransformArgs args) {
  await_earlier_kernels();
  const int spans = (args.q_cols + kThreads * kChunk - 1) / (kThreads * kChunk);
  const int64_t row = blockIdx.x / spans;
  const int col = (blockIdx.x % spans * kThreads + threadIdx.x) * kChunk;
  const int channel = col & (args.transform.head_dim - 1);
  const auto load = [&](const Rows& x) { return kIsF16 ? load_f16_chunk(x, row, col) : x.load_chunk(row, col); };
  const auto store = [&](const Rows& x, const Chunk& chunk) {
    kIsF16 ? store_f16_chunk(x, row, col, chunk) : x.store_chunk(row, col, chunk);
  };
  Chunk q = col < args.q_cols ? load(args.q) : Chunk{};
  Chunk k = col < args.k_cols ? load(args.k) : Chunk{};
  const bool appends = args.v && col < args.k_cols;
  const Chunk v = appends ? args.v.load_chunk(row, col) : Chunk{};
  const int first_slot = appends && args.first_slots != nullptr ? args.first_slots[args.sequences[row]] : 0;
  const int64_t slot = appends ? first_slot + args.positions[row] : 0;
  args.transform.apply(q, k, row, channel);
  if (col < args.q_cols) store(args.q, q);
  if (appends) {
    const int head_dim = args.transform.head_dim;
    args.cached_keys.store_chunk(col / head_dim, slot * head_dim + channel, k);
    args.cached_values.store_chunk(col / head_dim, slot * head_dim + channel, v);
  } else if (col < args.k_cols) {
    store(args.k, k);
  }
}

void launch_chunks(Context& ctx, const Tensor& q, const TransformArgs& args) {
  launch(ctx, q.dtype() == DType::f16 ? transform_chunks<true> : transform_chunks<false>,
         {.blocks_x = q.rows() * ceil_div(args.q_cols, kThreads * kChunk), .threads = kThreads}, args);
}

// Heads of any size: a block takes one head of one row through shared memory.
__global__ void transform_ragged_heads(const TransformArgs args) {
  extern __shared__ float head[];
  await_earlier_kernels();
  const auto& [q_gain, k_gain, rotation, eps, pairs, head_dim] = args.transform;
  const int64_t row = blockIdx.x;
  const bool is_query = blockIdx.y * head_dim < args.q_cols;
  const Rows x = is_query ? args.q : args.k;
  const float* gain = is_query ? q_gain : k_gain;
  const int first = blockIdx.y * head_dim - (is_query ? 0 : args.q_cols);
  float squares = 0;
  for (int d = threadIdx.x; d < head_dim; d += kThreads) {
    head[d] = x.load(row, first + d);
    squares = fmaf(head[d], head[d], squares);
  }
  const float inverse_rms = 1 / sqrtf(reduce_block<Sum>(squares) / head_dim + eps);
  for (int d = threadIdx.x; d < head_dim && gain != nullptr; d += kThreads)
    head[d] = normalize(head[d], inverse_rms, gain[d], KeepF32{});
  __syncthreads();
  for (int d = threadIdx.x; d < head_dim; d += kThreads) {
    float value = head[d];
    if (d < 2 * pairs) {
      const float* turn = rotation + 2 * (row * pairs + d % pairs);
      value = fmaf(d < pairs ? -head[d + pairs] : head[d - pairs], turn[1], value * turn[0]);
    }
    x.store(row, first + d, value);
  }
}

}  // namespace

void Generic::transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const {
  const TransformArgs args = args_of(heads, transform);
  if (HeadTransformView::fits(heads, transform)) return launch_chunks(ctx, heads.q, args);
  HB_ASSERT(heads.q.dtype() != DType::f16);
  launch(ctx, transform_ragged_heads,
         {.blocks_x = heads.q.rows(),
          .blocks_y = heads.query_heads() + heads.key_heads(),
          .threads = kThreads,
          .shared_bytes = static_cast<int>(heads.head_dim * sizeof(float))},
         args);
}

bool Generic::try_transform_and_append(Context& ctx, const Heads& heads, const HeadTransform& transform,
                                       const TokenPositions& places, const KvCache& cache) const {
  if (transform.is_identity() || !HeadTransformView::fits(heads, transform) || !is_aligned(heads.v)) return false;
  TransformArgs args = args_of(heads, transform);
  args.v = heads.v;
  args.cached_keys = cache.keys;
  args.cached_values = cache.values;
  args.sequences = places.sequences.data<int32_t>();
  args.positions = places.positions.data<int32_t>();
  args.first_slots = cache.first_slots.data<int32_t>();
  launch_chunks(ctx, heads.q, args);
  return true;
}

}  // namespace halfbyte::kernels
