// The ring through which sparse attention's queries and gathered rows pass, and the loader that fills it.
#pragma once

#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/indexed_rows.cuh"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90::gathering {

using sparse::kWidth;
constexpr int kTile = 64;  // heads of a task, and rows of a tile
constexpr int kBoxes = 2 * kWidth / kBoxBytes;
constexpr int kHalfBoxes = kBoxes / 2;
constexpr int kSlots = 3;
constexpr int kWarpRows = 16;

/// Divides by multiplying, which is exact while the dividend times the divisor stays under 2^31.
struct Divisor {
  int value;
  uint32_t reciprocal;

  explicit Divisor(int64_t divisor)
      : value(static_cast<int>(divisor)), reciprocal(static_cast<uint32_t>(ceil_div(int64_t{1} << 31, divisor))) {}
  __device__ int divide(int dividend) const {
    return static_cast<int>(uint64_t{reciprocal} * static_cast<uint32_t>(dividend) >> 31);
  }
};

struct Args {
  Rows q;
  Rows out;  ///< one row for each split of each query
  ListView lists[2];
  const float2* rotation;
  const float2* out_rotation;
  const float* sinks;
  float* log_totals;  ///< [queries, splits, heads] in base 2, if there are splits
  bool normalizes;
  float eps;
  int heads;
  Divisor head_tiles;
  Divisor splits;
  int tasks;
};

/// 64 heads of one query, over one split of its rows.
struct Task {
  int query, split, out_row, first_head;

  __device__ Task(const Args& args, int index) : out_row(args.head_tiles.divide(index)) {
    first_head = (index - out_row * args.head_tiles.value) * kTile;
    query = args.splits.divide(out_row);
    split = out_row - query * args.splits.value;
  }
};

/// What the loader says about a tile.
struct TileFacts {
  uint16_t present[kTile / kWarpRows];  ///< a bit for each row
  int is_last;                          ///< of its task
  int padding;
};

/// What the scorer says about a tile's weights, for each head.
struct WeightFacts {
  float rescale[kTile];  ///< of the sums so far, before this tile is added
  float finish[kTile];   ///< of the sums after the last tile
  int is_last;
};

/// A task's slots are its queries, and then one or more tiles of rows. What belongs to a slot is free again once both
/// summing warpgroups have refilled it.
struct SharedStorage {
  Box<kTile> slots[kSlots][kBoxes];
  Box<kTile> weights[kSlots];
  Box<kTile>
      spare;  ///< in its first half, what of q the scorer has no registers for; in its second, results on their way out
  TileFacts tiles[kSlots];
  Barrier filled[kSlots];
  Barrier scored[kSlots];
  WeightFacts facts[kSlots];
};
static_assert(sizeof(SharedStorage) <= kMostSharedBytes);

/// Fills 16 rows of one half of each slot. It runs a whole ring ahead of its warp's sums, and reads spans and indices
/// one slot further ahead still, so that it never waits for them.
template <bool kIsFp8>
class Loader {
 public:
  __device__ Loader(const Args& args, SharedStorage& shared, int half) : args_(args), shared_(shared), half_(half) {
    begin_task(blockIdx.x);
  }

  /// `slot` is the next in the ring, and nothing reads this half of it any more.
  __device__ void refill(int slot) {
    if (task_ >= args_.tasks) return;
    if (tile_ < 0) {
      const Task task(args_, task_);
      load_queries(slot, task);
#pragma unroll
      for (int list = 0; list < 2; ++list)
        spans_[list] = {shuffle_from(ahead_, 2 * list), shuffle_from(ahead_, 2 * list + 1)};
      const int tiles = (entries(0) + entries(1) + kTile - 1) / kTile;
      const int share = args_.splits.divide(tiles + args_.splits.value - 1);
      tile_ = task.split * share;
      end_tile_ = min(tiles, tile_ + share);
    } else {
      load_rows(slot);
      if (++tile_ >= end_tile_) return begin_task(task_ + gridDim.x);
    }
    const int entry = tile_ * kTile + own_row(), later = entry - entries(0);
    ahead_ = later < 0            ? args_.lists[0].index(query_, entry)
             : later < entries(1) ? args_.lists[1].index(query_, later)
                                  : -1;
  }

  /// FP8 rows arrive in the first half of each 16 bytes. This widens those of the last refill in place.
  __device__ void finish_refill() {
    if (!kIsFp8 || narrow_slot_ < 0) return;
    await_copies<0>();
#pragma unroll 1
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const uint32_t scales = shuffle_from(scales_, 4 * i + lane() / 8);
#pragma unroll
      for (int box = 0; box < kHalfBoxes; ++box) {
        if (is_bf16_box(box)) continue;
        uint4* place = piece(narrow_slot_, i, box);
        *place = sparse::widen_fp8(*reinterpret_cast<const uint2*>(place), scales >> 8 * box);
      }
    }
    publish_to_tma();
    shared_.filled[narrow_slot_].arrive();
    narrow_slot_ = -1;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int first_row() { return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows; }
  /// The row whose address this lane works out.
  __device__ static int own_row() { return first_row() + lane() % kWarpRows; }

  __device__ int entries(int list) const { return args_.lists[list].entries(spans_[list]); }
  __device__ bool is_bf16_box(int box) const { return box == kHalfBoxes - 1 && half_ == 1; }
  __device__ uint4* piece(int slot, int i, int box) const {
    return shared_.slots[slot][half_ * kHalfBoxes + box].at(first_row() + 4 * i + lane() / 8, lane() % 8);
  }

  __device__ void begin_task(int index) {
    task_ = index;
    tile_ = -1;
    if (index >= args_.tasks) return;
    query_ = Task(args_, index).query;
    // One word for each lane: a value that is the same for the whole warp would be waited for at once.
    const ListView& list = args_.lists[lane() / 2 % 2];
    ahead_ = list.spans != nullptr ? list.spans[2 * query_ + lane() % 2] : lane() % 2 * list.most;
  }

  __device__ void load_queries(int slot, const Task& task) {
    const int head = task.first_head + own_row();
    copy_bf16(slot, head < args_.heads ? args_.q.at<uint8_t>(task.query, head * 2 * kWidth) : nullptr);
  }

  __device__ void load_rows(int slot) {
    const bool is_first = tile_ * kTile + own_row() < entries(0);
    const ListView& list = args_.lists[is_first ? 0 : 1];
    const int row = list.row(is_first ? spans_[0] : spans_[1], ahead_);
    const uint32_t present = __ballot_sync(0xFFFFFFFFU, row >= 0);
    if (half_ == 0 && lane() == 0) {
      shared_.tiles[slot].present[first_row() / kWarpRows] = static_cast<uint16_t>(present);
      if (first_row() == 0) shared_.tiles[slot].is_last = tile_ + 1 >= end_tile_;
    }
    const uint8_t* values = row >= 0 ? list.pages.values(row) : nullptr;
    if constexpr (kIsFp8) {
      scales_ = row >= 0 ? reinterpret_cast<const uint32_t*>(list.pages.scales(row))[half_] : 0;
      copy_fp8(slot, values);
    } else {
      copy_bf16(slot, values);
    }
  }

  __device__ static const uint8_t* row_of(const uint8_t* own, int i) {
    return reinterpret_cast<const uint8_t*>(shuffle_from(reinterpret_cast<uint64_t>(own), 4 * i + lane() / 8));
  }

  /// A null row becomes zeros, here and below.
  __device__ void copy_bf16(int slot, const uint8_t* own) {
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const uint8_t* row = row_of(own, i);
      const uint8_t* source = row + half_ * kWidth + lane() % 8 * 16;
#pragma unroll
      for (int box = 0; box < kHalfBoxes; ++box)
        copy_async(piece(slot, i, box), source + box * kBoxBytes, row != nullptr);
    }
    shared_.filled[slot].expect_copies();
    // Widened rows are plain stores, so with them the barrier counts threads. That would cost bf16 rows a fifth.
    kIsFp8 ? shared_.filled[slot].arrive() : shared_.filled[slot].arrive_as_warp();
  }

  __device__ void copy_fp8(int slot, const uint8_t* own) {
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const uint8_t* row = row_of(own, i);
#pragma unroll
      for (int box = 0; box < kHalfBoxes; ++box) {
        const uint8_t* source =
            row + (half_ * kHalfBoxes + box) * kFp8RowBlock + lane() % 8 * (is_bf16_box(box) ? 16 : 8);
        auto* target = reinterpret_cast<uint2*>(piece(slot, i, box));
        copy_eight_async(target, source, row != nullptr);
        if (is_bf16_box(box)) copy_eight_async(target + 1, source + 8, row != nullptr);
      }
    }
    commit_copies();
    narrow_slot_ = slot;
  }

  const Args& args_;
  SharedStorage& shared_;
  int half_;
  int task_;
  int query_ = 0;
  int tile_;  ///< the next to load, or -1 for the queries
  int end_tile_ = 0;
  Span spans_[2];
  int ahead_;  ///< for the next refill: a word of the spans, or the index of `own_row`
  int narrow_slot_ = -1;
  uint32_t scales_ = 0;
};

}  // namespace halfbyte::kernels::sm90::gathering
