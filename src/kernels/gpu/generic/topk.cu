// Top-k by radix selection: three counting passes find the last chosen rank, and a fourth lists the entries in order.
// Only counts are added atomically, so the result does not depend on timing. A block takes one query.
#include <algorithm>

#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/indexed_formulas.h"

namespace halfbyte::kernels {
namespace {

constexpr int kFewestThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int64_t kMostKeptBytes = 48 << 10;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

/// Padded, so that threads that each sum a run of bins read different banks.
struct Counts {
  int values[kBins + kBins / 32];

  __device__ int& operator[](unsigned bin) { return values[bin + bin / 32]; }
};

struct ChooseArgs {
  Rows scores;
  const int32_t* spans;
  Rows choices;
  int most;
  int room;
  int kept_turns;
};

template <class Count>
__device__ __forceinline__ Count scan_warp(Count value) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Count earlier = shuffle_from(value, max(lane - distance, 0));
    if (lane >= distance) value += earlier;
  }
  return value;
}

/// The sum of `value` over the earlier threads. A barrier must lie between two calls.
template <class Count>
__device__ __forceinline__ Count sum_before(Count value) {
  __shared__ Count totals[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Count within = scan_warp(value);
  if (lane == kWarpSize - 1) totals[warp] = within;
  __syncthreads();
  return shuffle_from(scan_warp(lane < warp ? totals[lane] : 0), kWarpSize - 1) + within - value;
}

extern __shared__ uint4 kept_ranks[];

/// A thread's entries, four at each turn. A warp's turns cover one stretch of them. Loops over them stay rolled,
/// because in decoding the code takes longer to fetch than to run.
struct Ranks {
  const float* scores;
  int count;
  int turns;
  int kept_turns;

  __device__ int first(int turn) const {
    return 4 * ((threadIdx.x / kWarpSize * turns + turn) * kWarpSize + threadIdx.x % kWarpSize);
  }
  /// Those past the end have rank 0.
  __device__ uint4 load(int turn) const {
    const int entry = first(turn);
    const float4 four = *reinterpret_cast<const float4*>(scores + (entry < count ? entry : 0));
    const auto rank = [&](int i, float score) { return entry + i < count ? rank_of(score) : 0; };
    return make_uint4(rank(0, four.x), rank(1, four.y), rank(2, four.z), rank(3, four.w));
  }
  __device__ uint4& kept(int turn) const { return kept_ranks[turn * blockDim.x + threadIdx.x]; }
  __device__ uint4 operator[](int turn) const { return turn < kept_turns ? kept(turn) : load(turn); }
};

/// The entries above `rank` are chosen, and the first `ties` of those at it.
struct Threshold {
  uint32_t rank;
  int ties;
};

/// The highest bin at which the counts, summed downwards, reach `wanted`; and how many are wanted from it.
__device__ Threshold find_bin(Counts& counts, int wanted) {
  __shared__ Threshold found;
  const int share = kBins / blockDim.x;
  const int top = kBins - 1 - threadIdx.x * share;
  int own = 0;
#pragma unroll 2
  for (int i = 0; i < share; ++i) own += counts[top - i];
  int left = wanted - sum_before(own);
#pragma unroll 2
  for (int i = 0; i < share; ++i) {
    const int count = counts[top - i];
    if (left > 0 && left <= count) found = {static_cast<uint32_t>(top - i), left};
    left -= count;
    counts[top - i] = 0;
  }
  __syncthreads();
  return found;
}

/// Of four entries, those above the threshold; and in the high half, those at it.
__device__ __forceinline__ int count_against(uint4 four, uint32_t threshold) {
  int both = 0;
#pragma unroll
  for (const uint32_t rank : {four.x, four.y, four.z, four.w})
    both += rank > threshold ? 1 : rank == threshold ? 1 << 16 : 0;
  return both;
}

__device__ void list_chosen(const Ranks& ranks, Threshold threshold, int32_t* choices) {
  int above = 0, ties = 0;
#pragma unroll 1
  for (int turn = 0; turn < ranks.turns; ++turn) {
    const int both = count_against(ranks[turn], threshold.rank);
    above += both & 0xFFFF;
    ties += both >> 16;
  }
  // From here on, these count the entries before the warp's turn.
  const uint64_t before = shuffle_from(sum_before(uint64_t{static_cast<uint32_t>(ties)} << 32 | above), 0);
  above = static_cast<int>(before), ties = static_cast<int>(before >> 32);
#pragma unroll 1
  for (int turn = 0; turn < ranks.turns; ++turn) {
    const uint4 four = ranks[turn];
    const int own = count_against(four, threshold.rank), through = scan_warp(own);
    int tie = ties + ((through - own) >> 16);
    int place = above + ((through - own) & 0xFFFF) + min(tie, threshold.ties), entry = ranks.first(turn);
#pragma unroll
    for (const uint32_t rank : {four.x, four.y, four.z, four.w}) {
      if (rank > threshold.rank || (rank == threshold.rank && tie++ < threshold.ties)) choices[place++] = entry;
      ++entry;
    }
    const int all = shuffle_from(through, kWarpSize - 1);
    above += all & 0xFFFF;
    ties += all >> 16;
  }
}

__global__ void __launch_bounds__(kMostThreads) choose_highest(const ChooseArgs args) {
  __shared__ Counts counts;
  for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) counts[bin] = 0;
  await_earlier_kernels();
  const int count = min(args.spans[2 * blockIdx.x + 1], args.most);
  int32_t* choices = args.choices.at<int32_t>(blockIdx.x, 0);
  if (count <= args.room) {
    for (int i = threadIdx.x; i < args.room; i += blockDim.x) choices[i] = i < count ? i : -1;
    return;
  }
  const int turns = (count + 4 * blockDim.x - 1) / (4 * blockDim.x);
  const Ranks ranks{args.scores.at<float>(blockIdx.x, 0), count, turns, min(turns, args.kept_turns)};

  for (int first = 0; first < ranks.kept_turns; first += 4) {
    const uint4 loaded[] = {ranks.load(first), ranks.load(first + 1), ranks.load(first + 2), ranks.load(first + 3)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < ranks.kept_turns) ranks.kept(first + i) = loaded[i];
    }
  }
  __syncthreads();

  // The last digit repeats a bit of the one before, which does no harm.
  Threshold threshold{0, args.room};
  uint32_t settled = 0;
#pragma unroll 1
  for (int pass = 1; pass <= 3; ++pass) {
    const int shift = max(32 - pass * kDigitBits, 0);
#pragma unroll 1
    for (int turn = 0; turn < turns && ranks.first(turn) < count; ++turn) {
      const uint4 four = ranks[turn];
#pragma unroll
      for (const uint32_t rank : {four.x, four.y, four.z, four.w}) {
        if ((rank & settled) == threshold.rank) atomicAdd(&counts[(rank >> shift) % kBins], 1);
      }
    }
    __syncthreads();
    const Threshold digit = find_bin(counts, threshold.ties);
    threshold = {threshold.rank | digit.rank << shift, digit.ties};
    settled = ~0U << shift;
  }

  list_chosen(ranks, threshold, choices);
}

}  // namespace

void Generic::topk_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const {
  // A few queries wait for latency, so they spread over more threads.
  const int64_t per_thread = choices.rows() <= ctx.gpu().multiprocessors ? 8 : 16;
  int threads = kFewestThreads;
  while (threads < kMostThreads && threads * per_thread < scores.cols()) threads *= 2;
  const int turn_bytes = threads * static_cast<int>(sizeof(uint4));
  const auto kept_turns = static_cast<int>(std::min(ceil_div(scores.cols(), 4 * threads), kMostKeptBytes / turn_bytes));
  launch(ctx, choose_highest, {.blocks_x = choices.rows(), .threads = threads, .shared_bytes = kept_turns * turn_bytes},
         ChooseArgs{scores, spans.data<int32_t>(), choices, static_cast<int>(scores.cols()),
                    static_cast<int>(choices.cols()), kept_turns});
}

}  // namespace halfbyte::kernels
