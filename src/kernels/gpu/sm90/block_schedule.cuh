// The order in which a task's three neighbouring query blocks, A, B and C, take their key blocks. They advance in steps
// of one block each, and a block that several take in the same step is loaded once. Any order gives the right result,
// so this one only lines up what the lists have in common:
//
//   A:  in all three | in A and B | the rest
//   B:  in all three | in A and B | in B and C | the rest
//   C:  in all three | the rest   | in B and C | the rest
//
// Each part starts from the task's own blocks, whose logits tend to be highest, so that offsets seldom move later.
#pragma once

#include "kernels/gpu/block_sparse_view.cuh"

namespace halfbyte::kernels::sm90 {

constexpr int kTaskBlocks = 3;

/// A key block for each query block of a task. A task's first entry holds the lengths of the lists instead.
struct alignas(8) ScheduleEntry {
  uint16_t blocks[kTaskBlocks + 1];
};

struct BlockSchedule {
  ScheduleEntry* entries;
  int* next_task;  ///< starts at 0
  int tasks, entries_per_task;

  __device__ ScheduleEntry* of(int task) const { return entries + int64_t{task} * entries_per_task; }
};

/// `memory` receives the tensor that the result points into.
BlockSchedule schedule_blocks(Context& ctx, const BlockSparseView& view, Tensor& memory);

}  // namespace halfbyte::kernels::sm90
