// Top-k by radix selection: three counting passes find the last chosen rank, and a fourth lists the entries in order.
// Only counts are added atomically, so the result does not depend on timing. A block takes one query.
#include "kernels/gpu/generic/sparse_attention.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/sparse_formulas.h"

namespace halfbyte::kernels {
namespace {

constexpr int kFewestThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

struct ChooseArgs {
  Rows scores;
  const int32_t* spans;
  Rows choices;
  int most;
  int room;
};

struct Scan {
  int before;
  int total;
};

__device__ __forceinline__ int scan_warp(int value) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = shuffle_from(value, max(lane - distance, 0));
    if (lane >= distance) value += earlier;
  }
  return value;
}

/// The sums of `value` over the earlier threads and over all. A barrier must lie between two calls.
__device__ __forceinline__ Scan scan_block(int value) {
  __shared__ int totals[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int within = scan_warp(value);
  if (lane == kWarpSize - 1) totals[warp] = within;
  __syncthreads();
  const int own = lane < blockDim.x / kWarpSize ? totals[lane] : 0;
  const int warps = scan_warp(own);
  return {shuffle_from(warps - own, warp) + within - value, shuffle_from(warps, kWarpSize - 1)};
}

/// A thread's 16 neighbouring entries of one sweep of the block. Those past the end have rank 0.
struct Ranks {
  uint32_t values[kChunk] = {};
  int first;

  __device__ Ranks(const Rows& scores, int sweep, int count) : first(sweep + threadIdx.x * kChunk) {
    if (first >= count) return;
    const Chunk chunk = load_f32_chunk(scores.at<float>(blockIdx.x, first));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = first + i < count ? rank_of(chunk[i]) : 0;
  }
};

/// The entries above `rank` are chosen, and the first `ties` of those at it.
struct Threshold {
  uint32_t rank;
  int ties;
};

/// The highest bin at which the counts, summed downwards, reach `wanted`; and how many are wanted from it.
__device__ Threshold find_bin(int (&counts)[kBins], int wanted) {
  __shared__ Threshold found;
  const int share = kBins / blockDim.x;
  const int top = kBins - 1 - threadIdx.x * share;
  int own = 0;
  for (int i = 0; i < share; ++i) own += counts[top - i];
  int left = wanted - scan_block(own).before;
  for (int i = 0; i < share; ++i) {
    const int count = counts[top - i];
    if (left > 0 && left <= count) found = {static_cast<uint32_t>(top - i), left};
    left -= count;
    counts[top - i] = 0;
  }
  __syncthreads();
  return found;
}

__global__ void __launch_bounds__(kMostThreads) choose_highest(const ChooseArgs args) {
  __shared__ int counts[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) counts[bin] = 0;
  await_earlier_kernels();
  const int count = min(args.spans[2 * blockIdx.x + 1], args.most);
  int32_t* choices = args.choices.at<int32_t>(blockIdx.x, 0);
  if (count <= args.room) {
    for (int i = threadIdx.x; i < args.room; i += blockDim.x) choices[i] = i < count ? i : -1;
    return;
  }
  const Ranks kept(args.scores, 0, count);
  const auto for_each_sweep = [&](const auto& visit) {
    visit(kept);
    for (int sweep = blockDim.x * kChunk; sweep < count; sweep += blockDim.x * kChunk)
      visit(Ranks(args.scores, sweep, count));
  };
  __syncthreads();

  // The last digit repeats a bit of the one before, which does no harm.
  Threshold threshold{0, args.room};
  uint32_t settled = 0;
  for (int pass = 1; pass <= 3; ++pass) {
    const int shift = max(32 - pass * kDigitBits, 0);
    for_each_sweep([&](const Ranks& ranks) {
      if (ranks.first >= count) return;
#pragma unroll
      for (const uint32_t rank : ranks.values) {
        if ((rank & settled) == threshold.rank) atomicAdd(&counts[(rank >> shift) % kBins], 1);
      }
    });
    __syncthreads();
    const Threshold digit = find_bin(counts, threshold.ties);
    threshold = {threshold.rank | digit.rank << shift, digit.ties};
    settled = ~0U << shift;
  }

  int above_before = 0, ties_before = 0;
  for_each_sweep([&](const Ranks& ranks) {
    int both = 0;  // ties in the high half
#pragma unroll
    for (const uint32_t rank : ranks.values) both += rank > threshold.rank ? 1 : rank == threshold.rank ? 1 << 16 : 0;
    const Scan scan = scan_block(both);
    int ties = ties_before + (scan.before >> 16);
    int place = above_before + (scan.before & 0xFFFF) + min(ties, threshold.ties);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t rank = ranks.values[i];
      if (rank > threshold.rank || (rank == threshold.rank && ties++ < threshold.ties))
        choices[place++] = ranks.first + i;
    }
    above_before += scan.total & 0xFFFF;
    ties_before += scan.total >> 16;
    __syncthreads();
  });
}

}  // namespace

void generic::SparseKernels::choose_keys(Context& ctx, const Tensor& scores, const Tensor& spans,
                                         const Tensor& choices) const {
  int threads = kFewestThreads;
  while (threads < kMostThreads && threads * kChunk < scores.cols()) threads *= 2;
  if (choices.rows() <= ctx.card().multiprocessors) threads = kMostThreads;
  launch(ctx, choose_highest, {.blocks_x = choices.rows(), .threads = threads},
         ChooseArgs{scores, spans.data<int32_t>(), choices, static_cast<int>(scores.cols()),
                    static_cast<int>(choices.cols())});
}

}  // namespace halfbyte::kernels
