// Block-sparse attention on `wgmma`. Lists taken one by one would be bound by L2, so each persistent thread block takes
// three neighbouring query blocks at a time, one for each maths warpgroup, and loads a block that they have in common
// once (`block_schedule.cuh`). What binds then is the instructions spent on each score.
//
// A loading warp turns a task into steps: one for its queries, one for each record of Sol's means, and one for each
// entry of the schedule. A step takes as many slots of a ring as it has distinct records. Its barriers and its notes
// stand in a second ring, which every warpgroup follows, whether or not the step has a record for it.
#include <cuda_fp16.h>

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/block_softmax.cuh"
#include "kernels/gpu/sm90/block_schedule.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

using sm80::BlockRecords;
using sm80::BlockScores;
using sm80::kBlocksPerWindow;
using sm80::place;

constexpr int kMathsThreads = kTaskBlocks * kWarpgroupSize;
constexpr int kSteps = 16;

template <class Format>
struct AttentionArgs {
  BlockSparseView view;
  BlockRecords<Format> records;
  BlockSchedule schedule;
};

/// What a warpgroup does in a task's first step.
struct TaskNote {
  int head;  ///< negative after the last task
  int block;
  uint16_t own_steps, idle_steps;  ///< after those of the means
  uint32_t slot;                   ///< its distance from the first, in units of 16 bytes
};

/// And in the others.
struct KeyNote {
  uint2 hidden_keys;
  uint32_t unused;
  uint32_t slot;
};

union alignas(16) Note {
  TaskNote task;
  KeyNote key;
};

template <class Format>
struct SharedStorage {
  static constexpr int kSlots = Format::kFp8Values ? 10 : Format::kInt8Scores ? 8 : 6;
  static_assert(kSlots >= 2 * kTaskBlocks && kSlots <= kSteps);

  /// The MMAs read seven more rows of weights than a record has, into columns that nobody uses.
  union alignas(1024) Slot {
    typename Format::KeyRecord key;
    typename Format::QueryRecord query;
  };

  Slot slots[kSlots];
  /// The weighted mean of the windows that have ended, in f16.
  uint4 window_means[Format::kFp8Values ? kHeadDim / 16 : 1][kMathsThreads];
  uint4 bytes_of_255[8];
  Note notes[kSteps][kTaskBlocks];
  Barrier filled[kSteps], drained[kSteps];
};

/// A warp, whose lane g serves warpgroup g.
template <class Format>
class Loader {
 public:
  __device__ Loader(const AttentionArgs<Format>& args, SharedStorage<Format>& shared) : args_(args), shared_(shared) {}

  __device__ __forceinline__ void run() {
    while (true) {
      const int task = shuffle_from(lane() == 0 ? atomicAdd(args_.schedule.next_task, 1) : 0, 0);
      if (task >= args_.schedule.tasks) break;
      load_task(task);
    }
    load_step(TaskNote{.head = -1}, false, args_.records.queries);
  }

 private:
  using Storage = SharedStorage<Format>;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ void load_task(int task) {
    const BlockSparseView& view = args_.view;
    const bool serves = lane() < kTaskBlocks;
    const int2 place = view.place_of(task, kTaskBlocks);
    const int head = place.x, block = place.y * kTaskBlocks + lane(), existing = min(block, view.queries.blocks - 1);
    const ScheduleEntry* entries = args_.schedule.of(task);
    const int length = serves ? entries[0].blocks[lane()] : 0;
    int next = serves ? entries[1].blocks[lane()] : 0;
    const int longest = __reduce_max_sync(0xFFFFFFFFU, length), means = args_.records.key_records - view.keys.blocks;
    load_step(TaskNote{head, block, static_cast<uint16_t>(length), static_cast<uint16_t>(longest - length)}, serves,
              args_.records.query(head, existing));
    const auto* keys = args_.records.key(head / view.heads_per_key, 0);
#pragma unroll 1
    for (int record = 0; record < means; ++record) {
      load_step(KeyNote{reinterpret_cast<const uint2*>(view.list(head, existing))[record]}, lane() == 0,
                keys + view.keys.blocks + record);
    }
#pragma unroll 1
    for (int step = 0; step < longest; ++step) {
      const int own = step < length ? next : -1, before = __shfl_up_sync(0xFFFFFFFFU, own, 1);
      if (serves) next = entries[step + 2].blocks[lane()];
      load_step(KeyNote{}, own >= 0 && (lane() == 0 || own != before), keys + own);
    }
  }

  /// A lane that `loads` nothing shares the slot of the lane before it.
  template <class AnyNote, class Record>
  __device__ __forceinline__ void load_step(AnyNote note, bool loads, const Record* record) {
    const uint32_t loading = ballot(loads);
    const int count = __popc(loading);
    int slot = next_slot_ + __popc(loading << (31 - lane())) - 1;
    if (slot >= Storage::kSlots) slot -= Storage::kSlots;
    next_slot_ += count;
    if (next_slot_ >= Storage::kSlots) next_slot_ -= Storage::kSlots;
    // Steps drain in order, so only the last slot's earlier user needs asking.
    step_starts_ = (step_starts_ * 2 + 1) << max(count - 1, 0);
    const unsigned user = step_ - __popc(step_starts_ & ((1U << Storage::kSlots) - 1));
    shared_.drained[user % kSteps].wait(user / kSteps % 2);
    Barrier& filled = shared_.filled[step_ % kSteps];
    if (lane() < kTaskBlocks) {
      note.slot = slot * (sizeof shared_.slots[0] / 16);
      Note any;
      memcpy(&any, &note, sizeof any);
      shared_.notes[step_ % kSteps][lane()] = any;
      filled.arrive_expecting(loads ? sizeof *record : 0);
      if (loads) load_bytes(&shared_.slots[slot], record, sizeof *record, filled);
    }
    ++step_;
  }

  const AttentionArgs<Format>& args_;
  Storage& shared_;
  unsigned step_ = 0;
  uint32_t step_starts_ = ~0U;  ///< bit i is set if the slot taken i slots ago was the first of its step
  int next_slot_ = 0;
};

/// Zero, for a finite x. Given a constant in an accumulator, ptxas 13.0 waits for each MMA before it starts the next.
__device__ __forceinline__ float opaque_zero(float x) {
  asm volatile("sub.f32 %0, %0, %0;" : "+f"(x));
  return x;
}

/// A maths warpgroup's part in one task.
template <class Format>
class Attender {
 public:
  __device__ Attender(const AttentionArgs<Format>& args, SharedStorage<Format>& shared, int group, unsigned& step)
      : args_(args), shared_(shared), group_(group), step_(step) {}

  /// False if there was no task left.
  __device__ __forceinline__ bool run() {
    const TaskNote task = await_step().task;
    if (task.head < 0) return false;
    const BlockSparseView& view = args_.view;
    const int slot = threadIdx.x % kWarpgroupSize / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    const int rows[] = {view.queries.row(task.block, slot), view.queries.row(task.block, slot + 8)};
    read_queries(slot_at(task.slot).query);
    if (const int row = threadIdx.x % 2 == 0 ? rows[0] : rows[1]; view.gate && row >= 0)
      prefetch_to_l2(view.gate.at<uint16_t>(row, task.head * kHeadDim + threadIdx.x % 4 / 2 * 64));

    const int own_steps = shuffle_from(int{task.own_steps}, 0);
    for (float& total : softmax_.totals.values) total = opaque_zero(view.score_scale);
    add_blocks<true>(args_.records.key_records - view.keys.blocks);
    int done = 0;
    do {
      const int count = Format::kFp8Values ? min(kBlocksPerWindow, own_steps - done) : own_steps;
      add_blocks<false>(count);
      if constexpr (Format::kFp8Values) end_window(done == 0);
      done += count;
    } while (done < own_steps);
    for (int idle = 0; idle < task.idle_steps; ++idle) await_step(), release(step_ - 1);

    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      factors[h] = Format::kFp8Values ? (stored_totals_[h] == 0 ? 0 : 1) : sm80::inverse_or_zero(softmax_.total(h));
    if constexpr (Format::kFp8Values) read_windows();
    if (task.block < view.queries.blocks)
      sm80::store_block_rows(view, args_.records, task.head, task.block, rows, softmax_.sums, factors);
    return true;
  }

 private:
  using Softmax = sm80::BlockSoftmax<Format>;
  using KeyRecord = typename Format::KeyRecord;
  static constexpr int kScoreSteps = Format::kScoreTiles * kStepsPerBox;
  static constexpr bool kBiasByMma = Format::kFp8Values;
  /// Whether the registers hold a block's scores beside the weights of the block before.
  static constexpr bool kOverlaps = Format::kInt8Scores;

  __device__ __forceinline__ const Note& await_step() {
    shared_.filled[step_ % kSteps].wait(step_ / kSteps % 2);
    return shared_.notes[step_++ % kSteps][group_];
  }

  __device__ __forceinline__ void release(unsigned step) { shared_.drained[step % kSteps].arrive_as_warp(); }

  __device__ __forceinline__ auto& slot_at(uint32_t slot) {
    return *reinterpret_cast<typename SharedStorage<Format>::Slot*>(reinterpret_cast<uint4*>(shared_.slots) + slot);
  }

  __device__ static uint64_t in_slot(uint64_t description, uint32_t slot) {
    return (description & 0xFFFFFFFF00000000ULL) | (static_cast<uint32_t>(description) + slot);
  }

  __device__ __forceinline__ void read_queries(typename Format::QueryRecord& record) {
    const int first = threadIdx.x % kWarpgroupSize / kWarpSize * 16;
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) record.q[step / 4].load_a(queries_[step], first, step % 4 * 16);
    softmax_.start(record.scales + first, args_.view.score_scale);
    publish_to_tma();  // or the next copy could overtake these reads
    release(step_ - 1);
  }

  using RawScores = Sums<std::conditional_t<Format::kInt8Scores, int32_t, float>, kSparseBlock>;

  __device__ __forceinline__ void start_scores(RawScores& raw, uint32_t slot) {
    const KeyRecord& key = shared_.slots[0].key;
    const uint64_t k = in_slot(describe(key.k), slot);
    if constexpr (kBiasByMma) mma_uint8(raw, all_255_, describe_plain(shared_.bytes_of_255, 0), false);
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      const uint64_t b = advance(k, step / kStepsPerBox * sizeof key.k[0] + step % kStepsPerBox * 32);
      if constexpr (Format::kInt8Scores) {
        mma_int8(raw, queries_[step], b, kBiasByMma || step > 0);
      } else {
        mma_bf16(raw, queries_[step], b, step > 0);
      }
    }
    commit_mmas();
  }

  template <bool kOfMeans>
  __device__ __forceinline__ void weigh(RawScores& raw, const KeyNote& note, const typename Softmax::Lines& lines) {
    raw.pin();
    BlockScores scores;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if constexpr (Format::kInt8Scores) {
        scores[i] = __int_as_float(raw[i] + (kBiasByMma ? 0 : Softmax::kBias));
      } else {
        scores[i] = raw[i];
      }
    }
    if constexpr (kOfMeans) sm80::hide_keys(scores, note.hidden_keys);
    softmax_.weigh(scores, lines, weights_,
                   [this](int h, float factor) { totals_[h] *= factor, stored_totals_[h] *= factor; });
  }

  __device__ __forceinline__ void start_values(uint32_t slot) {
    const KeyRecord& key = shared_.slots[0].key;
    softmax_.sums.pin(), softmax_.totals.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < Softmax::kSteps; ++step) {
      if constexpr (Format::kFp8Values) {
        mma_e4m3(softmax_.sums, softmax_.totals, weights_[step],
                 advance(in_slot(describe_narrow(&key.v), slot), step * 32));
      } else {
        mma_bf16_transposed(softmax_.sums, weights_[step],
                            advance(in_slot(describe(key.v, sizeof key.v[0]), slot), step * 16 * kBoxBytes), true);
        mma_bf16(softmax_.totals, weights_[step], advance(in_slot(describe_plain(key.weights, 16), slot), step * 32),
                 true);
      }
    }
    commit_mmas();
  }

  /// A sum of positive terms would lose most in E4M3's short accumulator, so the totals leave it after every block.
  __device__ __forceinline__ void end_values() {
    softmax_.sums.pin(), softmax_.totals.pin();
    if constexpr (Format::kFp8Values) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float& total = softmax_.totals[place(h, 0)];
        totals_[h] += total, total = opaque_zero(total);
      }
    }
  }

  /// The wait for a block lies under the values of the block before, and its scores start right behind those.
  template <bool kOfMeans>
  __device__ __forceinline__ void add_blocks(int count) {
    if (count <= 0) return;
    KeyNote note;
    const auto next = [&](auto after_values) {
      note = await_step().key;
      if constexpr (!kOverlaps && after_values) await_mmas<0>();
      RawScores raw;
      begin_mmas();
      start_scores(raw, note.slot);
      typename Softmax::Lines lines =
          softmax_.lines(slot_at(note.slot).key.scale, kOfMeans ? kSparseBlockDoublings : 0);
      // Computed here, they lie under the MMAs.
      asm volatile("" : "+f"(lines.factors[0]), "+f"(lines.factors[1]), "+f"(lines.terms[0]), "+f"(lines.terms[1]));
      if constexpr (kOverlaps && after_values) await_mmas<1>();
      if constexpr (after_values) release(step_ - 2);
      await_mmas<0>();
      if constexpr (after_values) end_values();
      weigh<kOfMeans>(raw, note, lines);
    };
    next(std::false_type{});
#pragma unroll 1
    for (int done = 1; done < count; ++done) start_values(note.slot), next(std::true_type{});
    start_values(note.slot);
    await_mmas<0>();
    release(step_ - 1);
    end_values();
  }

  /// Moves the sums out of the tensor core's short accumulator, into the mean of all windows.
  __device__ __forceinline__ void end_window(bool is_first) {
    float own[2];
    __half2 stored[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total = stored_totals_[h] + shuffle_from(totals_[h], threadIdx.x % kWarpSize / 4 * 4);
      own[h] = sm80::inverse_or_zero(total);
      stored[h] = __float2half2_rn(stored_totals_[h] * own[h]);
      stored_totals_[h] = total, totals_[h] = 0;
    }
#pragma unroll
    for (int j = 0; j < kHeadDim / 16; ++j) {
      __half2 pairs[4];
      const uint4 earlier = is_first ? uint4{} : shared_.window_means[j][threadIdx.x];
      memcpy(pairs, &earlier, sizeof pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* two = &softmax_.sums[8 * j + 2 * i];
        pairs[i] = __hfma2(pairs[i], stored[i % 2], __floats2half2_rn(two[0] * own[i % 2], two[1] * own[i % 2]));
      }
      uint4 joined;
      memcpy(&joined, pairs, sizeof pairs);
      shared_.window_means[j][threadIdx.x] = joined;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h)
      stored_totals_[h] *= softmax_.move_offset(h, softmax_.relaxed_offset(h, stored_totals_[h]));
    softmax_.sums = {};
  }

  __device__ __forceinline__ void read_windows() {
#pragma unroll
    for (int j = 0; j < kHeadDim / 16; ++j) {
      __half halves[8];
      const uint4 joined = shared_.window_means[j][threadIdx.x];
      memcpy(halves, &joined, sizeof halves);
#pragma unroll
      for (int i = 0; i < 8; ++i) softmax_.sums[8 * j + i] = __half2float(halves[i]);
    }
  }

  const AttentionArgs<Format>& args_;
  SharedStorage<Format>& shared_;
  const int group_;
  unsigned& step_;
  const uint32_t all_255_[4] = {~0U, ~0U, ~0U, ~0U};
  uint32_t queries_[kScoreSteps][4];
  typename Softmax::Weights weights_;
  Softmax softmax_;
  float totals_[2] = {};  ///< of this window, in a row's first lane
  float stored_totals_[2] = {};
};

template <class Format>
__global__ void __launch_bounds__(kMathsThreads + kWarpgroupSize, 1)
    attend_in_steps(const __grid_constant__ AttentionArgs<Format> args) {
  static_assert(sizeof(SharedStorage<Format>) <= kMostSharedBytes);
  auto& shared = shared_storage<SharedStorage<Format>>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.filled) barrier.init(kTaskBlocks);
    for (Barrier& barrier : shared.drained) barrier.init(kMathsThreads / kWarpSize);
  }
  if (threadIdx.x < 8) shared.bytes_of_255[threadIdx.x] = make_uint4(~0U, ~0U, ~0U, ~0U);
  publish_to_tma();
  __syncthreads();
  await_earlier_kernels();
  const int group = warpgroup_index();
  if (group == kTaskBlocks) {
    give_up_registers<32>();
    if (threadIdx.x % kWarpgroupSize < kWarpSize) Loader<Format>(args, shared).run();
  } else {
    claim_registers<160>();
    unsigned step = 0;
    while (Attender<Format>(args, shared, group, step).run()) {
    }
  }
}

}  // namespace

}  // namespace halfbyte::kernels::sm90

namespace halfbyte::kernels {

void Sm90::block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                  const Tensor& out) const {
  using namespace sm90;
  if (!sm80::can_quantize_heads(heads.q.dtype(), heads.head_dim))
    return Sm80::block_sparse_attention(ctx, heads, options, out);
  const sm80::BlockOperands operands = sm80::prepare_blocks(ctx, heads, options);
  const BlockSparseView view(heads, options.sparsity, operands.lists, out);
  Tensor memory;
  const BlockSchedule schedule = schedule_blocks(ctx, view, memory);
  sm80::with_block_format(options.mode, [&]<class Format>(Format) {
    ctx.note_use(Format::kFp8Values    ? "sm90.block_sparse_attention_int8_fp8"
                 : Format::kInt8Scores ? "sm90.block_sparse_attention_int8"
                                       : "sm90.block_sparse_attention_exact");
    launch(ctx, attend_in_steps<Format>,
           {.blocks_x = std::min<int64_t>(schedule.tasks, ctx.gpu().multiprocessors),
            .threads = kMathsThreads + kWarpgroupSize,
            .shared_bytes = sizeof(SharedStorage<Format>)},
           {view, BlockRecords<Format>(operands), schedule});
  });
}

}  // namespace halfbyte::kernels
