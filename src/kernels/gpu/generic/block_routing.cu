// Which blocks each query block attends, from the blocks' means: an f32 GEMM for c_ij, then a warp for each list.
// VSA's coarse output is a second GEMM, of the softmax of c_ij with V_j.
#include <algorithm>

#include "kernels/gpu/block_sparse_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels::generic {
namespace {

constexpr int kThreads = 128;
constexpr int kTile = 64;
constexpr int kDepth = 16;

Matrices matrices_of(const Tensor& tensor, int64_t heads, int64_t cols) {
  if (!tensor) return {};
  return {tensor.data<float>(), static_cast<int>(tensor.dim(1)), static_cast<int>(cols),
          static_cast<int>(tensor.dim(2)), static_cast<int>(heads / tensor.rows())};
}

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
      values[i] = row < sizes.rows && col < sizes.cols ? matrix[row * sizes.stride + col] : 0;
    }
  }
  __device__ __forceinline__ void store(float (&tile)[kDepth][kTile + 4]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile[place(i).x][place(i).y] = values[i];
  }
};

/// logits = scale a b^T if `kWritesLogits`, and otherwise out = logits b. A thread holds 8 rows of 4 columns.
template <bool kWritesLogits>
__global__ void __launch_bounds__(kThreads) multiply_tiles(const __grid_constant__ MeansGemm args) {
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
      out[out_row * args.out.stride + out_col] = sums[i / 4][i % 4] * args.scale;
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

/// A warp's logits from block `first` on, the earliest of them in registers. Places outside hold minus infinity.
class Logits {
 public:
  __device__ __forceinline__ Logits(const float* row, int first, int end)
      : own_(row + first + threadIdx.x % kWarpSize), count_(end - first - threadIdx.x % kWarpSize) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = i * kWarpSize < count_ ? own_[i * kWarpSize] : -INFINITY;
  }

  template <class Combine, class Term>
  __device__ __forceinline__ float fold(Term term) const {
    float result = Combine::kIdentity;
#pragma unroll
    for (const float logit : held_) result = Combine{}(result, term(logit));
#pragma unroll 4
    for (int j = kHeld * kWarpSize; j < count_; j += kWarpSize) result = Combine{}(result, term(own_[j]));
    return reduce_lanes<Combine>(result);
  }

  __device__ __forceinline__ float largest() const {
    return fold<Max>([](float x) { return x; });
  }

 private:
  static constexpr int kHeld = 24;

  const float* own_;
  int count_;
  float held_[kHeld];
};

/// The `top_k` logits are those above `bound`, and the first `ties` that equal it.
struct Cut {
  float bound;
  int ties;
};

/// By bisection: at least `top_k` logits are not below `low`, and fewer are not below `high`.
__device__ Cut cut_top_k(const RouteArgs& args, const float* row) {
  const Logits logits(row, args.prefix, args.key_blocks);
  float low = -logits.fold<Max>([](float x) { return x == -INFINITY ? x : -x; });
  float high = nextafterf(logits.largest(), INFINITY);
  int above = 0;
  for (float middle = low / 2 + high / 2; low < middle && middle < high; middle = low / 2 + high / 2) {
    const auto count = static_cast<int>(logits.fold<Sum>([middle](float x) { return x >= middle ? 1.0F : 0.0F; }));
    if (count == args.top_k) return {middle, count};
    if (count > args.top_k) {
      low = middle;
    } else {
      high = middle, above = count;
    }
  }
  return {low, args.top_k - above};
}

__device__ void softmax_in_place(const RouteArgs& args, float* row) {
  const Logits logits(row, 0, args.key_blocks);
  const float largest = logits.largest();
  const float inverse = 1 / logits.fold<Sum>([largest](float x) { return __expf(x - largest); });
#pragma unroll 8
  for (int j = threadIdx.x % kWarpSize; j < args.logits.stride; j += kWarpSize)
    row[j] = j < args.key_blocks ? __expf(row[j] - largest) * inverse : 0;
}

__global__ void __launch_bounds__(kThreads) choose_blocks(const __grid_constant__ RouteArgs args) {
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarpSize, head = args.first_head + blockIdx.y;
  const int block = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (block >= args.query_blocks) return;
  const int64_t list = int64_t{head} * args.query_blocks + block;
  float* logits = args.logits.data != nullptr ? args.logits.at(blockIdx.y, block) : nullptr;
  const bool is_sol = args.method == SparseMethod::sol;
  Cut cut{INFINITY, 0};
  if (args.mask == nullptr && is_sol) cut.bound = sol_threshold(args, head, block);
  if (args.mask == nullptr && !is_sol && args.top_k > 0) cut = cut_top_k(args, logits);
  int pairs = 0;
#pragma unroll 4
  for (int word = 0; word < args.words; ++word) {
    const int j = word * kWarpSize + lane;
    const bool exists = j < args.key_blocks;
    bool is_listed = exists && args.mask != nullptr && args.mask[list * args.key_blocks + j] != 0;
    if (args.mask == nullptr) {
      const uint32_t ties = ballot(exists && j >= args.prefix && logits[j] == cut.bound);
      is_listed = exists && (min(block, j) < args.prefix || logits[j] > cut.bound || (is_sol && abs(block - j) <= 1) ||
                             ((ties >> lane & 1) != 0 && __popc(ties & ((1U << lane) - 1)) < cut.ties));
      cut.ties -= __popc(ties);
    }
    if (exists && args.chosen != nullptr) args.chosen[list * args.key_blocks + j] = is_listed ? 1 : 0;
    const uint32_t bits = ballot(is_listed);
    if (lane == 0) args.bits[list * args.words + word] = bits;
    pairs += __popc(bits);
  }
  if (lane == 0 && args.pair_count != nullptr) atomicAdd(args.pair_count, static_cast<unsigned long long>(pairs));
  if (args.wants_softmax) softmax_in_place(args, logits);
}

}  // namespace

void multiply_means(Context& ctx, const MeansGemm& gemm) {
  launch(ctx, gemm.writes_logits ? multiply_tiles<true> : multiply_tiles<false>,
         {.blocks_x = ceil_div(gemm.out.cols, kTile),
          .blocks_y = ceil_div(gemm.out.rows, kTile),
          .blocks_z = gemm.heads,
          .threads = kThreads},
         gemm);
}

BlockMeans allocate_block_means(Context& ctx, const Heads& heads, const BlockSparsity& sparsity) {
  if (sparsity.method == SparseMethod::blocks) return {};
  const auto of = [&](const Tensor& x) {
    return ctx.empty({x.cols() / heads.head_dim, sparsity.blocks(x.rows()), heads.head_dim}, DType::f32);
  };
  return {of(heads.q), of(heads.k), of(heads.v)};
}

BlockLists route_blocks(Context& ctx, const Heads& heads, const BlockSparsity& sparsity, const BlockMeans& means,
                        decltype(multiply_means)* multiply) {
  const int64_t count = heads.query_heads();
  const int64_t query_blocks = sparsity.blocks(heads.q.rows()), key_blocks = sparsity.blocks(heads.k.rows());
  const int64_t prefix = std::min(sparsity.prefix_blocks, key_blocks), padded = round_up(key_blocks, 64);
  const BlockLists lists{ctx.empty({count, query_blocks, padded / 32}, DType::i32),
                         sparsity.gate ? ctx.empty(means.q.shape(), DType::f32) : Tensor()};
  const int64_t batch = std::clamp<int64_t>(kRoutingLogitBytes / (4 * query_blocks * padded), 1, count);
  const Tensor logits = means.q ? ctx.empty({batch, query_blocks, padded}, DType::f32) : Tensor();
  const Tensor moments =
      sparsity.method == SparseMethod::sol ? ctx.empty({heads.key_heads(), 2, heads.head_dim}, DType::f32) : Tensor();
  const auto of_heads = [&](const Tensor& x) { return matrices_of(x, count, heads.head_dim); };
  RouteArgs args{.method = sparsity.method,
                 .q_means = of_heads(means.q),
                 .k_means = of_heads(means.k),
                 .logits = matrices_of(logits, batch, key_blocks),
                 .k_moments = of_heads(moments),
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
    const auto size = static_cast<int>(std::min(batch, count - args.first_head));
    if (logits) multiply(ctx, {args.q_means, args.k_means, args.logits, args.first_head, size, args.scale, true});
    launch(ctx, choose_blocks, warps(query_blocks, size), args);
    if (lists.coarse)
      multiply(ctx, {args.logits, of_heads(means.v), of_heads(lists.coarse), args.first_head, size, 1, false});
  }
  return lists;
}

}  // namespace halfbyte::kernels::generic
