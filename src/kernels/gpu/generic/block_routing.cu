// Which blocks each query block attends, from the blocks' means: an f32 GEMM for c_ij, then a warp for each list.
// VSA's coarse output is a second GEMM, of the softmax of c_ij with V_j.
#include <algorithm>

#include "kernels/attention_recipe.h"
#include "kernels/gpu/block_sparse_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels::generic {
namespace {

constexpr int kThreads = 128;
constexpr int kTile = 64;
constexpr int kDepth = 16;

/// A matrix for each head, or for each `heads_per_matrix` heads.
struct Matrices {
  float* data;
  int rows, cols, heads_per_matrix;

  __device__ float* at(int head, int row) const {
    return data + (int64_t{head / heads_per_matrix} * rows + row) * cols;
  }
};

Matrices matrices_of(const Tensor& tensor, int64_t heads) {
  if (!tensor) return {};
  return {tensor.data<float>(), static_cast<int>(tensor.dim(1)), static_cast<int>(tensor.dim(2)),
          static_cast<int>(heads / tensor.rows())};
}

struct GemmArgs {
  Matrices a, b, out;
  int first_head;  ///< the logits' heads count from it
  float scale;
};

/// A thread's share of a [kDepth][kTile] tile, on its way from a matrix whose rows or columns are the depth.
template <bool kRowsAreDepth>
struct TileLoad {
  static constexpr int kCount = kDepth * kTile / kThreads;
  float values[kCount];

  __device__ static int2 place(int i) {
    const int index = i * kThreads + threadIdx.x;
    return kRowsAreDepth ? make_int2(index / kTile, index % kTile) : make_int2(index % kDepth, index / kDepth);
  }
  __device__ __forceinline__ void load(const float* matrix, const Matrices& sizes, int depth, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int deep = depth + place(i).x, wide = first + place(i).y;
      const int row = kRowsAreDepth ? deep : wide, col = kRowsAreDepth ? wide : deep;
      values[i] = row < sizes.rows && col < sizes.cols ? matrix[row * sizes.cols + col] : 0;
    }
  }
  __device__ __forceinline__ void store(float (&tile)[kDepth][kTile + 4]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile[place(i).x][place(i).y] = values[i];
  }
};

/// logits = scale a b^T if `kWritesLogits`, and otherwise out = logits b. A thread holds 8 rows of 4 columns.
template <bool kWritesLogits>
__global__ void __launch_bounds__(kThreads) multiply_means(const __grid_constant__ GemmArgs args) {
  __shared__ __align__(16) float a_tile[kDepth][kTile + 4], b_tile[kDepth][kTile + 4];
  await_earlier_kernels();
  const int head = args.first_head + blockIdx.z;
  const float *a = args.a.at(kWritesLogits ? head : blockIdx.z, 0), *b = args.b.at(head, 0);
  const int row = threadIdx.x / 16 * 8, col = threadIdx.x % 16 * 4;
  TileLoad<false> next_a;
  TileLoad<!kWritesLogits> next_b;
  const auto load = [&](int depth) {
    next_a.load(a, args.a, depth, blockIdx.y * kTile);
    next_b.load(b, args.b, depth, blockIdx.x * kTile);
  };
  float sums[8][4] = {};
  load(0);
  for (int depth = 0; depth < args.a.cols; depth += kDepth) {
    __syncthreads();
    next_a.store(a_tile), next_b.store(b_tile);
    __syncthreads();
    load(depth + kDepth);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < 32; ++i)
        sums[i / 4][i % 4] = fmaf(a_tile[d][row + i / 4], b_tile[d][col + i % 4], sums[i / 4][i % 4]);
    }
  }
  float* out = args.out.at(kWritesLogits ? blockIdx.z : head, 0);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int out_row = blockIdx.y * kTile + row + i / 4, out_col = blockIdx.x * kTile + col + i % 4;
    if (out_row < args.out.rows && out_col < args.out.cols)
      out[out_row * args.out.cols + out_col] = sums[i / 4][i % 4] * args.scale;
  }
}

struct RouteArgs {
  SparseMethod method;
  Matrices q_means, k_means, logits;
  Matrices k_moments;  ///< two rows: the mean and the variance of K_j
  const uint8_t* mask;
  uint8_t* chosen;
  unsigned long long* pair_count;
  uint32_t* bits;
  int first_head, query_blocks, key_blocks, words, prefix, top_k;
  float tau, scale;
  bool wants_softmax;
};

/// A warp takes a channel.
__global__ void __launch_bounds__(kThreads) measure_key_means(const __grid_constant__ RouteArgs args) {
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize, head = blockIdx.y * args.k_means.heads_per_matrix;
  const int channel = min((blockIdx.x * kThreads + threadIdx.x) / kWarpSize, args.k_means.cols - 1U);
  const auto average = [&](auto term) {
    float sum = 0;
#pragma unroll 4
    for (int j = lane; j < args.key_blocks; j += kWarpSize) sum += term(args.k_means.at(head, j)[channel]);
    return reduce_lanes<Sum>(sum) / args.key_blocks;
  };
  const float mean = average([](float value) { return value; });
  const float variance = average([mean](float value) { return (value - mean) * (value - mean); });
  if (lane == 0) args.k_moments.at(head, 0)[channel] = mean, args.k_moments.at(head, 1)[channel] = variance;
}

__device__ float sol_threshold(const RouteArgs& args, int head, int block) {
  float centre = 0, variance = 0;
  for (int d = threadIdx.x % kWarpSize; d < args.q_means.cols; d += kWarpSize) {
    const float q = args.q_means.at(head, block)[d] * args.scale;
    centre = fmaf(q, args.k_moments.at(head, 0)[d], centre);
    variance = fmaf(q * q, args.k_moments.at(head, 1)[d], variance);
  }
  return reduce_lanes<Sum>(centre) + args.tau * sqrtf(reduce_lanes<Sum>(variance) + kSolVarianceFloor);
}

template <class Test>
__device__ __forceinline__ int count_after_prefix(const RouteArgs& args, const float* logits, Test test) {
  float count = 0;
#pragma unroll 4
  for (int j = args.prefix + threadIdx.x % kWarpSize; j < args.key_blocks; j += kWarpSize)
    count += test(logits[j]) ? 1.0F : 0.0F;
  return static_cast<int>(reduce_lanes<Sum>(count));
}

/// A bound with at most `top_k` logits above it and at least as many not below it, by bisecting the order of floats.
__device__ float top_k_bound(const RouteArgs& args, const float* logits) {
  const auto value_of = [](uint32_t rank) { return __uint_as_float(rank >> 31 != 0 ? rank ^ 1U << 31 : ~rank); };
  uint32_t rank = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const float bound = value_of(rank | bit);
    const int count = count_after_prefix(args, logits, [bound](float logit) { return logit >= bound; });
    if (count >= args.top_k) rank |= bit;
    if (count == args.top_k) break;
  }
  return value_of(rank);
}

__device__ void softmax_in_place(float* logits, int count) {
  const int lane = threadIdx.x % kWarpSize;
  float largest = -INFINITY, total = 0;
  for (int j = lane; j < count; j += kWarpSize) largest = fmaxf(largest, logits[j]);
  largest = reduce_lanes<Max>(largest);
  for (int j = lane; j < count; j += kWarpSize) total += expf(logits[j] - largest);
  const float inverse = 1 / reduce_lanes<Sum>(total);
  for (int j = lane; j < count; j += kWarpSize) logits[j] = expf(logits[j] - largest) * inverse;
}

__global__ void __launch_bounds__(kThreads) choose_blocks(const __grid_constant__ RouteArgs args) {
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize, head = args.first_head + blockIdx.y;
  const int block = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (block >= args.query_blocks) return;
  const int64_t list = int64_t{head} * args.query_blocks + block;
  float* logits = args.logits.data != nullptr ? args.logits.at(blockIdx.y, block) : nullptr;
  const bool is_sol = args.method == SparseMethod::sol;
  float bound = INFINITY;
  int ties_left = 0, pairs = 0;
  if (args.mask == nullptr && is_sol) bound = sol_threshold(args, head, block);
  if (args.mask == nullptr && !is_sol && args.top_k > 0) {
    bound = top_k_bound(args, logits);
    ties_left = args.top_k - count_after_prefix(args, logits, [bound](float logit) { return logit > bound; });
  }
  for (int word = 0; word < args.words; ++word) {
    const int j = word * kWarpSize + lane;
    const bool exists = j < args.key_blocks;
    bool is_listed = exists && args.mask != nullptr && args.mask[list * args.key_blocks + j] != 0;
    if (args.mask == nullptr) {
      const uint32_t ties = ballot(exists && j >= args.prefix && logits[j] == bound);
      is_listed = exists && (min(block, j) < args.prefix || logits[j] > bound || (is_sol && abs(block - j) <= 1) ||
                             ((ties >> lane & 1) != 0 && __popc(ties & ((1U << lane) - 1)) < ties_left));
      ties_left -= __popc(ties);
    }
    if (exists && args.chosen != nullptr) args.chosen[list * args.key_blocks + j] = is_listed ? 1 : 0;
    const uint32_t bits = ballot(is_listed);
    if (lane == 0) args.bits[list * args.words + word] = bits;
    pairs += __popc(bits);
  }
  if (lane == 0 && args.pair_count != nullptr) atomicAdd(args.pair_count, static_cast<unsigned long long>(pairs));
  if (args.wants_softmax) softmax_in_place(logits, args.key_blocks);
}

template <bool kWritesLogits>
void multiply(Context& ctx, const GemmArgs& args, int64_t heads) {
  launch(ctx, multiply_means<kWritesLogits>,
         {.blocks_x = ceil_div(args.out.cols, kTile),
          .blocks_y = ceil_div(args.out.rows, kTile),
          .blocks_z = heads,
          .threads = kThreads},
         args);
}

}  // namespace

BlockMeans allocate_block_means(Context& ctx, const Heads& heads, const BlockSparsity& sparsity) {
  if (sparsity.method == SparseMethod::blocks) return {};
  const auto of = [&](const Tensor& x) {
    return ctx.empty({x.cols() / heads.head_dim, sparsity.blocks(x.rows()), heads.head_dim}, DType::f32);
  };
  return {of(heads.q), of(heads.k), of(heads.v)};
}

BlockLists route_blocks(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, const BlockMeans& means) {
  const int64_t count = heads.query_heads();
  const int64_t query_blocks = sparsity.blocks(heads.q.rows()), key_blocks = sparsity.blocks(heads.k.rows());
  const int64_t prefix = std::min(sparsity.prefix_blocks, key_blocks);
  const BlockLists lists{ctx.empty({count, query_blocks, 2 * ceil_div(key_blocks, 64)}, DType::i32),
                         sparsity.gate ? ctx.empty(means.q.shape(), DType::f32) : Tensor()};
  const int64_t batch = std::clamp<int64_t>(kRoutingLogitBytes / (4 * query_blocks * key_blocks), 1, count);
  const Tensor logits = means.q ? ctx.empty({batch, query_blocks, key_blocks}, DType::f32) : Tensor();
  const Tensor moments =
      sparsity.method == SparseMethod::sol ? ctx.empty({heads.key_heads(), 2, heads.head_dim}, DType::f32) : Tensor();
  RouteArgs args{.method = sparsity.method,
                 .q_means = matrices_of(means.q, count),
                 .k_means = matrices_of(means.k, count),
                 .logits = matrices_of(logits, batch),
                 .k_moments = matrices_of(moments, count),
                 .mask = sparsity.block_mask.data<uint8_t>(),
                 .chosen = sparsity.chosen_blocks.data<uint8_t>(),
                 .pair_count = sparsity.pair_count.data<unsigned long long>(),
                 .bits = lists.bits.data<uint32_t>(),
                 .first_head = 0,
                 .query_blocks = static_cast<int>(query_blocks),
                 .key_blocks = static_cast<int>(key_blocks),
                 .words = static_cast<int>(lists.bits.dim(2)),
                 .prefix = static_cast<int>(prefix),
                 .top_k = static_cast<int>(std::min(sparsity.top_k, key_blocks - prefix)),
                 .tau = sparsity.tau,
                 .scale = static_cast<float>(1 / std::sqrt(heads.head_dim)),
                 .wants_softmax = static_cast<bool>(sparsity.gate)};
  const auto warps = [](int64_t x, int64_t y) {
    return Grid{.blocks_x = ceil_div(x * kWarpSize, kThreads), .blocks_y = y, .threads = kThreads};
  };
  if (moments) launch(ctx, measure_key_means, warps(heads.head_dim, heads.key_heads()), args);
  for (; args.first_head < count; args.first_head += static_cast<int>(batch)) {
    const int64_t size = std::min(batch, count - args.first_head);
    if (logits) multiply<true>(ctx, {args.q_means, args.k_means, args.logits, args.first_head, args.scale}, size);
    launch(ctx, choose_blocks, warps(query_blocks, size), args);
    if (!lists.coarse) continue;
    multiply<false>(
        ctx, {args.logits, matrices_of(means.v, count), matrices_of(lists.coarse, count), args.first_head, 1}, size);
  }
  return lists;
}

}  // namespace halfbyte::kernels::generic
