// The greedy choice, in two passes so that one row's megabyte is read by many blocks.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

/// A logit above the complement of its id, so that the largest rank is the choice.
using Rank = unsigned long long;
constexpr Rank kNotFinite = ~Rank{0};

struct ArgmaxArgs {
  Rows logits;
  int vocabulary;
  Rank* ranks;  ///< [rows, parts]
  int parts;
  int32_t* ids;
};

__device__ __forceinline__ Rank rank_of(float logit, int id) {
  if (!isfinite(logit)) return kNotFinite;
  const uint32_t bits = logit == 0 ? 0 : to_bits(logit);
  return Rank{logit < 0 ? ~bits : bits | 0x80000000U} << 32 | static_cast<uint32_t>(~id);
}

__device__ Rank largest_in_block(Rank rank) {
  __shared__ Rank shares[kThreads / kWarpSize];
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) rank = max(rank, shuffle_xor(rank, mask));
  if (threadIdx.x % kWarpSize == 0) shares[threadIdx.x / kWarpSize] = rank;
  __syncthreads();
  for (const Rank share : shares) rank = max(rank, share);
  return rank;
}

__global__ void __launch_bounds__(kThreads) rank_parts(const ArgmaxArgs args) {
  await_earlier_kernels();
  Rank best = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int id = min(static_cast<int>((blockIdx.y * kPerThread + i) * kThreads + threadIdx.x), args.vocabulary - 1);
    best = max(best, rank_of(*args.logits.at<float>(blockIdx.x, id), id));
  }
  best = largest_in_block(best);
  if (threadIdx.x == 0) args.ranks[int64_t{blockIdx.x} * args.parts + blockIdx.y] = best;
}

__global__ void __launch_bounds__(kThreads) argmax_of_parts(const ArgmaxArgs args) {
  await_earlier_kernels();
  Rank best = 0;
  for (int part = threadIdx.x; part < args.parts; part += kThreads)
    best = max(best, args.ranks[int64_t{blockIdx.x} * args.parts + part]);
  best = largest_in_block(best);
  if (threadIdx.x == 0) args.ids[blockIdx.x] = best == kNotFinite ? -1 : static_cast<int32_t>(~best);
}

}  // namespace

void Generic::argmax(Context& ctx, const Tensor& logits, const Tensor& ids) const {
  const Tensor ranks = ctx.empty({logits.rows(), ceil_div(logits.cols(), kThreads * kPerThread)}, DType::i64);
  const ArgmaxArgs args{logits, static_cast<int>(logits.cols()), ranks.data<Rank>(), static_cast<int>(ranks.cols()),
                        ids.data<int32_t>()};
  launch(ctx, rank_parts, {.blocks_x = logits.rows(), .blocks_y = args.parts, .threads = kThreads}, args);
  launch(ctx, argmax_of_parts, {.blocks_x = logits.rows(), .threads = kThreads}, args);
}

}  // namespace halfbyte::kernels
