#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/block_schedule.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

constexpr int kThreads = 128;

struct ScheduleArgs {
  BlockSparseView view;
  BlockSchedule schedule;
};

enum Part : uint8_t { kAll, kAB, kBC, kRestOfA, kRestOfB, kRestOfC, kParts };

/// One word of a task's lists, by part.
struct PartBits {
  uint32_t bits[kParts];

  __device__ PartBits(const BlockSparseView& view, int2 place, int word) {
    const auto list = [&](int g) {
      const int block = place.y * kTaskBlocks + g;
      return block < view.queries.blocks ? view.list(place.x, block)[word] : 0;
    };
    const uint32_t a = list(0), b = list(1), c = list(2);
    bits[kAll] = a & b & c, bits[kAB] = a & b & ~c, bits[kBC] = ~a & b & c;
    bits[kRestOfA] = a & ~b, bits[kRestOfB] = b & ~a & ~c, bits[kRestOfC] = c & ~b;
  }
};

/// A warp takes a task.
__global__ void __launch_bounds__(kThreads) line_up_lists(const __grid_constant__ ScheduleArgs args) {
  await_earlier_kernels();
  const BlockSparseView& view = args.view;
  const int lane = threadIdx.x % kWarpSize, task = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (task == 0 && lane == 0) *args.schedule.next_task = 0;
  if (task >= args.schedule.tasks) return;
  const int2 place = view.place_of(task, kTaskBlocks);
  int sizes[kParts] = {};
  for (int first = 0; first < view.words; first += kWarpSize) {
    const PartBits parts(view, place, min(first + lane, view.words - 1));
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      sizes[part] += __reduce_add_sync(0xFFFFFFFFU, first + lane < view.words ? __popc(parts.bits[part]) : 0);
  }
  const int after_ab = sizes[kAll] + sizes[kAB], length_c = sizes[kAll] + sizes[kBC] + sizes[kRestOfC];
  // C's list may end before B's comes to their common blocks. Those that cannot line up count among its rest.
  const int lined_up = max(0, min(sizes[kBC], length_c - after_ab));
  const auto rest_of_c = [&](int rank) { return sizes[kAll] + rank + (rank < sizes[kAB] ? 0 : lined_up); };
  ScheduleEntry* steps = args.schedule.of(task) + 1;
  if (lane == 0) {
    steps[-1].blocks[0] = after_ab + sizes[kRestOfA];
    steps[-1].blocks[1] = after_ab + sizes[kBC] + sizes[kRestOfB];
    steps[-1].blocks[2] = length_c;
  }
  const int own_word = min(place.y * kTaskBlocks, view.keys.blocks - 1) / 32;
  int ranks[kParts] = {};
  for (int done = 0; done < view.words; ++done) {
    const int word = (own_word + done) % view.words;
    const PartBits parts(view, place, word);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int rank = ranks[part] + __popc(parts.bits[part] & ((1U << lane) - 1));
      ranks[part] += __popc(parts.bits[part]);
      if ((parts.bits[part] >> lane & 1) == 0) continue;
      const auto put = [&](int g, int step) { steps[step].blocks[g] = word * 32 + lane; };
      if (part == kAll) put(0, rank), put(1, rank), put(2, rank);
      if (part == kAB) put(0, sizes[kAll] + rank), put(1, sizes[kAll] + rank);
      if (part == kBC) put(1, after_ab + rank);
      if (part == kBC) put(2, rank < lined_up ? after_ab + rank : rest_of_c(sizes[kRestOfC] + rank - lined_up));
      if (part == kRestOfA) put(0, after_ab + rank);
      if (part == kRestOfB) put(1, after_ab + sizes[kBC] + rank);
      if (part == kRestOfC) put(2, rest_of_c(rank));
    }
  }
}

}  // namespace

BlockSchedule schedule_blocks(Context& ctx, const BlockSparseView& view, Tensor& memory) {
  static_assert(sizeof(ScheduleEntry) == sizeof(int64_t));
  // The loader reads one entry ahead.
  const int tasks = view.heads * view.groups(kTaskBlocks), entries_per_task = view.keys.blocks + 2;
  memory = ctx.empty({int64_t{tasks} * entries_per_task + 1}, DType::i64);
  const BlockSchedule schedule{memory.data<ScheduleEntry>() + 1, memory.data<int>(), tasks, entries_per_task};
  launch(ctx, line_up_lists, {.blocks_x = ceil_div(tasks, kThreads / kWarpSize), .threads = kThreads},
         {view, schedule});
  return schedule;
}

}  // namespace halfbyte::kernels::sm90
