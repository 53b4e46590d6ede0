// Sparse attention over gathered rows of 512 values, each both key and value. Bound by the tensor cores for long lists,
// by reading q and writing the result for short ones, and by latency in decoding.
//
// The MMA's rows are 64 heads of one query. One warpgroup holds their q in registers, where it norms and turns it, and
// makes each tile's softmax weights. Two more hold half of the result each, add the tile to it, and refill their half
// of its slot. Blocks are persistent, so the next query is being prepared while the last one's result is stored. With
// too few queries to fill the GPU, their rows are split, and a second kernel merges the parts and adds the sink.
#include "kernels/gpu/sm90/sm90.h"

#include <algorithm>
#include <array>

#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm90/indexed_ring.cuh"
#include "kernels/indexed_attention.h"

namespace halfbyte::kernels {
namespace {

using namespace sm90;
using namespace sparse;
using namespace gathering;

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kScorerRegisters = 184;
constexpr int kSummerRegisters = 160;
constexpr int kSteps = kWidth / 16;
constexpr int kSharedSteps = 2;  // of q, which stay in shared memory
constexpr int kMostSplits = 20;
constexpr int kScorerBarrier = 3;  // 1 and 2 are the summers'
// A score may pass the one that the weights are relative to by this many doublings, so that sums are seldom rescaled.
constexpr float kHeadroom = 8;

/// With g = lane / 4, a thread of any warpgroup holds this head of a task and the one 8 after it.
__device__ __forceinline__ int own_head() {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / 4;
}

/// Where this lane's row of four 8 x 8 matrices lies, for the 16 columns of `step`.
__device__ __forceinline__ uint4* fragment_row(Box<kTile>& box, int step) {
  const int lane = threadIdx.x % kWarpSize;
  return box.at(threadIdx.x / kWarpSize * kWarpRows + lane % 16, 2 * step + lane / 16);
}

class Scorer {
 public:
  __device__ Scorer(const Args& args, SharedStorage& shared) : args_(args), shared_(shared) {}

  __device__ void run() {
    for (int index = blockIdx.x; index < args_.tasks; index += gridDim.x) {
      take_queries(Task(args_, index).query);
      largest_[0] = largest_[1] = kLowestScore;
      total_[0] = total_[1] = 0;
      int unannounced = -1;
      while (true) {
        const int slot = cursor_.stage;
        Sums<float, kTile> scores;
        start_scores(scores);
        // The sums of the tile before wait until now, so that they keep the tensor cores busy during this softmax.
        if (unannounced >= 0) shared_.scored[unannounced].arrive();
        await_mmas<0>();
        scores.pin();
        const bool is_last = shared_.tiles[slot].is_last;
        weigh(scores, slot);
        if (threadIdx.x == 0) shared_.facts[slot].is_last = is_last;
        if (is_last) finish(Task(args_, index), slot);
        publish_to_tma();
        cursor_.advance();
        unannounced = slot;
        if (is_last) break;
      }
      shared_.scored[unannounced].arrive();
    }
  }

 private:
  __device__ void take_queries(int query) {
    constexpr int kTurnedSteps = 2 * kPairs / 16;
    float2 angles[2 * kTurnedSteps];
#pragma unroll
    for (int i = 0; i < 2 * kTurnedSteps; ++i) {
      angles[i] = args_.rotation == nullptr ? make_float2(1, 0)
                                            : args_.rotation[int64_t{query} * kPairs + 4 * i + threadIdx.x % 4];
    }
    shared_.filled[cursor_.stage].wait(cursor_.parity);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      load_matrices(q_[step], fragment_row(shared_.slots[cursor_.stage][step / kStepsPerBox], step % kStepsPerBox));
    shared_.scored[cursor_.stage].arrive();
    cursor_.advance();
    sync_named(kScorerBarrier, kWarpgroupSize);
#pragma unroll
    for (int step = 0; step < kSharedSteps; ++step)
      store_matrices(fragment_row(shared_.spare, step), q_[step][0], q_[step][1], q_[step][2], q_[step][3]);
    publish_to_tma();
    sync_named(kScorerBarrier, kWarpgroupSize);

    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      uint32_t& pair = q_[i / 4][i % 4];
      const float low = low_bf16(pair), high = high_bf16(pair);
      squares[i % 4] = fmaf(low, low, fmaf(high, high, squares[i % 4]));
      if (const int turned = i / 2 - 2 * (kSteps - kTurnedSteps); turned >= 0)
        pair = turn_to_bf16(low, high, angles[turned]);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      scale_[h] = score_scale(reduce_lanes<Sum>(squares[h] + squares[2 + h], 4), args_.normalizes, args_.eps);
    }
  }

  __device__ void start_scores(Sums<float, kTile>& scores) {
    const uint64_t keys = describe(shared_.slots[cursor_.stage]);
    shared_.filled[cursor_.stage].wait(cursor_.parity);
    publish_to_tma();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t part = advance(keys, step / kStepsPerBox * sizeof(Box<kTile>) + step % kStepsPerBox * 32);
      if (step < kSharedSteps) {
        mma_bf16(scores, advance(describe(&shared_.spare), step * 32), part, step > 0);
      } else {
        mma_bf16(scores, q_[step], part, true);
      }
    }
    commit_mmas();
  }

  __device__ void weigh(Sums<float, kTile>& scores, int slot) {
    const uint2 present = *reinterpret_cast<const uint2*>(shared_.tiles[slot].present);
    if ((present.x & present.y) != ~0U) {
      const uint32_t own[] = {present.x >> threadIdx.x % 4 * 2, present.y >> threadIdx.x % 4 * 2};
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if ((own[i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float best = -INFINITY;
#pragma unroll
      for (int i = 2 * h; i < scores.kSize; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
      best = reduce_lanes<Max>(best, 4) * scale_[h];
      const bool leaps = best > largest_[h] + kHeadroom;
      const float rescale = leaps ? fast_exp2(largest_[h] - best) : 1;
      largest_[h] = leaps ? best : largest_[h];
      total_[h] *= rescale;
      if (threadIdx.x % 4 == 0) shared_.facts[slot].rescale[own_head() + 8 * h] = rescale;
    }
#pragma unroll
    for (int step = 0; step < kTile / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float even = fast_exp2(fmaf(scores[8 * step + 2 * i], scale_[i % 2], -largest_[i % 2]));
        const float odd = fast_exp2(fmaf(scores[8 * step + 2 * i + 1], scale_[i % 2], -largest_[i % 2]));
        total_[i % 2] += even + odd;
        pairs[i] = pack_bf16(even, odd);
      }
      store_matrices(fragment_row(shared_.weights[slot], step), pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }

  __device__ void finish(const Task& task, int slot) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int head = min(task.first_head + own_head() + 8 * h, args_.heads - 1);
      const float sink = args_.log_totals != nullptr ? 0 : fast_exp2(args_.sinks[head] * kLog2E - largest_[h]);
      const float total = reduce_lanes<Sum>(total_[h], 4);
      if (threadIdx.x % 4 != 0) continue;
      shared_.facts[slot].finish[own_head() + 8 * h] = total == 0 ? 0 : __frcp_rn(total + sink);
      if (args_.log_totals != nullptr && head == task.first_head + own_head() + 8 * h)
        args_.log_totals[task.out_row * args_.heads + head] = largest_[h] + __log2f(total);
    }
  }

  const Args& args_;
  SharedStorage& shared_;
  Cursor<kSlots> cursor_;
  uint32_t q_[kSteps][4];
  float scale_[2], largest_[2], total_[2];  ///< scores are in base 2, and totals by lane
};

template <bool kIsFp8>
class Summer {
 public:
  __device__ Summer(const Args& args, SharedStorage& shared, int half)
      : args_(args), shared_(shared), half_(half), loader_(args, shared, half) {}

  __device__ void run() {
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) {
      loader_.finish_refill();
      loader_.refill(slot);
    }
    pass_queries();
    for (int index = blockIdx.x; index < args_.tasks; index += gridDim.x) {
      Sums<float, kWidth / 2> sums;
      float finish[2];
      for (bool adds = false, is_last = false; !is_last; adds = true) {
        add_tile(sums, adds);
        const WeightFacts& facts = shared_.facts[cursor_.stage];
        is_last = facts.is_last;
        finish[0] = facts.finish[own_head()], finish[1] = facts.finish[own_head() + 8];
        sync_named(1 + half_, kWarpgroupSize);
        loader_.refill(cursor_.stage);
        cursor_.advance();
      }
      if (index + gridDim.x < args_.tasks) pass_queries();
      store(sums, finish, Task(args_, index));
    }
  }

 private:
  __device__ void pass_queries() {
    loader_.finish_refill();
    shared_.scored[cursor_.stage].wait(cursor_.parity);
    loader_.refill(cursor_.stage);
    cursor_.advance();
  }

  __device__ void add_tile(Sums<float, kWidth / 2>& sums, bool adds) {
    const int slot = cursor_.stage;
    shared_.scored[slot].wait(cursor_.parity);
    const float rescale[] = {shared_.facts[slot].rescale[own_head()], shared_.facts[slot].rescale[own_head() + 8]};
    if (adds && __any_sync(0xFFFFFFFFU, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < sums.kSize; ++i) sums[i] *= rescale[i / 2 % 2];
    }
    const uint64_t weights = describe(&shared_.weights[slot]);
    const uint64_t values = describe(&shared_.slots[slot][half_ * kHalfBoxes], sizeof(Box<kTile>));
    sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kTile / 16; ++step)
      mma_bf16_transposed(sums, advance(weights, step * 32), advance(values, step * 16 * kBoxBytes), adds || step > 0);
    commit_mmas();
    loader_.finish_refill();
    await_mmas<0>();
    sums.pin();
  }

  /// 32 columns of eight heads at a time pass through shared memory, so that a thread stores 16 bytes.
  __device__ void store(const Sums<float, kWidth / 2>& sums, const float (&finish)[2], const Task& task) const {
    constexpr int kPieces = kWidth / 2 / 8;
    const int lane = threadIdx.x % kWarpSize, first_row = 8 * (threadIdx.x / kWarpSize - 4);
    const int row = lane / 8 + lane / 4 % 2 * 4;  // neighbours then read different banks
    const int head = task.first_head + own_head() / kWarpRows * kWarpRows + row;
    uint4* written = shared_.spare.at(first_row + lane % 8, 4 + lane / 8);
    const uint4* read = shared_.spare.at(first_row + row, 4 + lane % 4);
    uint4* out = args_.out.at<uint4>(task.out_row, (2 * head + half_) * kPieces + lane % 4);
    const bool turns = half_ == 1 && args_.out_rotation != nullptr;
    const float2* angles = args_.out_rotation + int64_t{task.query} * kPairs + lane % 4;
#pragma unroll
    for (int part = 0; part < kPieces / 2; ++part) {
      const int first = part / 2 * 4, h = part % 2;
      uint32_t pairs[4];
#pragma unroll
      for (int j = first; j < first + 4; ++j) {
        const float even = sums[4 * j + 2 * h] * finish[h], odd = sums[4 * j + 2 * h + 1] * finish[h];
        const int pair = 4 * (j - kPieces) + kPairs;
        const float2 angle = pair >= 0 && turns ? angles[pair] : make_float2(1, 0);
        pairs[j - first] = pair >= 0 ? turn_to_bf16(even, odd, {angle.x, -angle.y}) : pack_bf16(even, odd);
      }
      store_matrices(written, pairs[0], pairs[1], pairs[2], pairs[3]);
      __syncwarp();
      const uint4 piece = *read;
      __syncwarp();
      if (head + 8 * h < args_.heads) __stcs(out + 8 * h * 2 * kPieces + first, piece);
    }
  }

  const Args& args_;
  SharedStorage& shared_;
  int half_;
  Cursor<kSlots> cursor_;
  Loader<kIsFp8> loader_;
};

template <bool kIsFp8>
__global__ void __launch_bounds__(kThreads, 1) attend_to_tiles(const __grid_constant__ Args args) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x < kSlots)
    shared.filled[threadIdx.x].init(kIsFp8 ? 2 * kWarpgroupSize : 8), shared.scored[threadIdx.x].init(kWarpgroupSize);
  if (threadIdx.x * 8 < args.heads) prefetch_to_l2(args.sinks + threadIdx.x * 8);
  __syncthreads();

  await_earlier_kernels();
  if (const int group = warpgroup_index(); group == 0) {
    claim_registers<kScorerRegisters>();
    Scorer(args, shared).run();
  } else {
    give_up_registers<kSummerRegisters>();
    Summer<kIsFp8>(args, shared, group - 1).run();
  }
}

struct MergeArgs {
  Rows parts;
  const float* log_totals;
  const float* sinks;
  Rows out;
  int splits;
};

/// A block takes one head. The parts are each normalised and turned back already.
__global__ void __launch_bounds__(kWidth / 4) merge_splits(const MergeArgs args) {
  await_earlier_kernels();
  const int head = blockIdx.x, first = blockIdx.y * args.splits, col = head * kWidth + 4 * threadIdx.x;
  const float sink = fmaxf(args.sinks[head] * kLog2E, kLowestScore);
  uint2 parts[kMostSplits];
  float log_totals[kMostSplits];
  float largest = sink;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    const bool exists = split < args.splits;
    parts[split] = exists ? *reinterpret_cast<const uint2*>(args.parts.at<uint16_t>(first + split, col)) : uint2{};
    log_totals[split] = exists ? args.log_totals[(first + split) * gridDim.x + head] : -INFINITY;
  }
#pragma unroll
  for (const float log_total : log_totals) largest = fmaxf(largest, log_total);
  float total = fast_exp2(sink - largest), sums[4] = {};
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    const float weight = fast_exp2(log_totals[split] - largest);
    total += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = i < 2 ? parts[split].x : parts[split].y;
      sums[i] = fmaf(weight, i % 2 == 0 ? low_bf16(pair) : high_bf16(pair), sums[i]);
    }
  }
  const float inverse = 1 / total;
  *reinterpret_cast<uint2*>(args.out.at<uint16_t>(blockIdx.y, col)) =
      make_uint2(pack_bf16(sums[0] * inverse, sums[1] * inverse), pack_bf16(sums[2] * inverse, sums[3] * inverse));
}

struct WidenArgs {
  PagesView narrow;
  uint4* wide;
};

__global__ void __launch_bounds__(kWidth / 8) widen_rows(const WidenArgs args) {
  await_earlier_kernels();
  args.wide[int64_t{blockIdx.x} * blockDim.x + threadIdx.x] = load_fp8_piece(args.narrow, blockIdx.x, 8 * threadIdx.x);
}

/// In a prompt each FP8 row is gathered many times, so widening all of them once costs less than doing so each time.
std::array<RowList, 2> widened_if_cheaper(Context& ctx, std::array<RowList, 2> lists, int64_t queries) {
  constexpr int64_t kMostWidenedRows = 1 << 18;
  constexpr int64_t kFewestReads = 16;
  const int64_t stored = lists[0].rows.rows() + lists[1].rows.rows();
  if (lists[0].rows.format.encoding == RowEncoding::bf16 || stored > kMostWidenedRows ||
      queries * (lists[0].most + lists[1].most) < kFewestReads * stored) {
    return lists;
  }
  for (RowList& list : lists) {
    if (list.rows.rows() == 0) continue;
    const Tensor wide = ctx.empty({list.rows.rows(), 2 * kWidth}, DType::u8);
    launch(ctx, widen_rows, {.blocks_x = wide.rows(), .threads = kWidth / 8}, WidenArgs{list.rows, wide.data<uint4>()});
    list.rows = {wide, {RowEncoding::bf16, kWidth, 2 * kPairs}};
  }
  return lists;
}

}  // namespace

void Sm90::indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const {
  if (!has_real_sizes(attention)) return Sm80::indexed_attention(ctx, attention, out);
  ctx.note_use("sm90.sparse_attention");
  const auto [first, second] = widened_if_cheaper(ctx, attention.lists, out.rows());
  const int64_t heads = attention.heads();
  const int64_t head_tiles = ceil_div(heads, kTile);
  const int64_t blocks = ctx.gpu().multiprocessors;
  const int64_t most_tiles = ceil_div(first.most + second.most, kTile);
  const int64_t splits = std::clamp<int64_t>(std::min(most_tiles, blocks / (out.rows() * head_tiles)), 1, kMostSplits);
  const int64_t tasks = out.rows() * splits * head_tiles;
  const Tensor parts = splits > 1 ? ctx.empty({out.rows() * splits, out.cols()}, DType::bf16) : out;
  const Tensor log_totals = splits > 1 ? ctx.empty({out.rows(), splits, heads}, DType::f32) : Tensor();
  launch(ctx, first.rows.format.encoding == RowEncoding::bf16 ? attend_to_tiles<false> : attend_to_tiles<true>,
         {.blocks_x = std::min(tasks, blocks), .threads = kThreads, .shared_bytes = sizeof(SharedStorage)},
         Args{attention.q,
              parts,
              {first, second},
              attention.turn.rotation.data<float2>(),
              attention.out_rotation.data<float2>(),
              attention.sinks.data<float>(),
              log_totals.data<float>(),
              attention.turn.normalizes,
              attention.turn.eps,
              static_cast<int>(heads),
              Divisor(head_tiles),
              Divisor(splits),
              static_cast<int>(tasks)});
  if (splits == 1) return;
  launch(ctx, merge_splits, {.blocks_x = heads, .blocks_y = out.rows(), .threads = kWidth / 4},
         MergeArgs{parts, log_totals.data<float>(), attention.sinks.data<float>(), out, static_cast<int>(splits)});
}

}  // namespace halfbyte::kernels
