// The four producer warps of the packed GEMM. One loads x, one loads the weights, one hands out tiles and one moves
// residuals in and results out, so that the maths warps only decode and multiply.
#pragma once

#include "kernels/gpu/sm80/tile_order.cuh"
#include "kernels/gpu/sm90/packed_tile.cuh"

namespace halfbyte::kernels::sm90::packed {

/// Where a block's part of a tile lies.
struct TilePlace {
  int row;         ///< of x and the result
  int copy_row;    ///< where the partition's copy of x begins
  int output;      ///< the first weight row
  int end_output;  ///< of the partition
};

// Tiles go down a band of rows before they go across, so the blocks at work share operands that stay in L2.
template <class T>
__device__ __forceinline__ TilePlace place_of(const PackedGemmArgs& args, int tile) {
  int row_tile = 0;
  if (args.row_tiles > 1) {
    const BandedTile banded(tile, kBandTiles, args.row_tiles, args.tile_ends.back());
    row_tile = banded.down;
    tile = banded.across;
  }
  int first_tile = 0;
  TilePlace place{row_tile * T::kRows, 0, 0, args.output_ends[0]};
#pragma unroll
  for (int p = 1; p < Partitions::kMost; ++p) {
    if (tile < args.tile_ends[p - 1]) break;
    first_tile = args.tile_ends[p - 1];
    place = {place.row, p * static_cast<int>(args.epilogue.out_rows), args.output_ends[p - 1], args.output_ends[p]};
  }
  place.output += ((tile - first_tile) * T::kCluster + blockIdx.x % T::kCluster) * T::kOutputs;
  return place;
}

/// Calls `load(place, depth)` for each of the block's stages.
template <class T, class Load>
__device__ __forceinline__ void for_each_stage(const PackedGemmArgs& args, Load load) {
  StreamK::Walk walk(args.plan, blockIdx.x / T::kCluster);
#pragma unroll 1
  for (StreamK::Segment segment{}; walk.next(args.plan, segment);) {
    const TilePlace place = place_of<T>(args, segment.tile);
    const int end = (segment.first + segment.count) * kWindowStages;
#pragma unroll 1
    for (int depth = segment.first * kWindowStages; depth < end; ++depth) load(place, depth);
  }
}

template <class T>
__device__ __forceinline__ void load_x(const PackedGemmArgs& args, SharedStorage<T>& shared) {
  const int part = blockIdx.x % T::kCluster;
  Cursor<T::kStages> cursor;
  await_earlier_kernels();
  for_each_stage<T>(args, [&](const TilePlace& place, int depth) {
    auto& x = shared.stages[cursor.stage].x;
    Barrier& filled = shared.ring.claim(cursor, sizeof(x));
    const int row = place.copy_row + place.row + part * (T::kRows / T::kCluster);
#pragma unroll
    for (int box = 0; box < T::Decoder::kInputBytes; ++box)
      load_box<T::kCluster>(&x[box][part], args.x, (depth * T::Decoder::kInputBytes + box) * kBoxBytes, row, filled);
    cursor.advance();
  });
}

/// Asking for a whole ring at once would only queue in L2, where it would hold up the kernel that x is waiting for.
template <class T>
__device__ __forceinline__ void load_weights(const PackedGemmArgs& args, SharedStorage<T>& shared) {
  constexpr int kScaleBytes = kTileRows * kStageCols / T::Decoder::kBlock;
  constexpr bool kIsPaced = T::kStages > kStagesInFlight + 1;
  Cursor<T::kStages> newest, oldest;
  int in_flight = 0;
  const auto pass_on_oldest = [&] {
    shared.weights_landed[oldest.stage].wait(oldest.parity);
    shared.ring.filled[oldest.stage].arrive();
    oldest.advance();
    --in_flight;
  };
  for_each_stage<T>(args, [&](const TilePlace& place, int depth) {
    auto& w = shared.stages[newest.stage].w;
    Barrier& landed = kIsPaced ? shared.weights_landed[newest.stage] : shared.ring.filled[newest.stage];
    const int tile = place.output / kTileRows;
    shared.ring.drained[newest.stage].wait(newest.parity ^ 1);
    landed.arrive_expecting(sizeof(w.codes) + T::kOutputs / kTileRows * kScaleBytes);
    load_lines(w.codes, args.codes, 0, depth * kStageWords, tile, landed, args.weight_policy);
    load_lines(w.scales, args.scales, depth * kScaleBytes, 0, tile, landed, args.weight_policy);
    newest.advance();
    if (kIsPaced && ++in_flight == kStagesInFlight) pass_on_oldest();
  });
  while (in_flight > 0) pass_on_oldest();
}

/// For each whole tile, brings the residual into the slabs and takes the results out.
template <class T>
__device__ __forceinline__ void move_slabs(const PackedGemmArgs& args, SharedStorage<T>& shared) {
  await_earlier_kernels();
  int parity = 0;
#pragma unroll 1
  for (int tile = blockIdx.x / T::kCluster; tile < args.plan.whole_tiles; tile += args.plan.workers, parity ^= 1) {
    const TilePlace place = place_of<T>(args, tile);
    const int groups = min(T::kGroups, max(place.end_output - place.output + kGroupOutputs - 1, 0) / kGroupOutputs);
    const int loads = args.epilogue.base ? groups : 0, byte = 2 * place.output;
    shared.slabs_ready.arrive_expecting(loads * sizeof(shared.slabs[0]));
#pragma unroll 1
    for (int i = 0; i < loads; ++i)
      load_box(&shared.slabs[i], args.residual, byte + i * kBoxBytes, place.row, shared.slabs_ready);
    shared.slabs_filled.wait(parity);
#pragma unroll 1
    for (int i = 0; i < groups; ++i) store_box(&shared.slabs[i], args.out, byte + i * kBoxBytes, place.row);
    await_stores<0>();
  }
}

/// A whole warp calls it.
template <class T>
__device__ __forceinline__ void fetch_epilogue(const PackedGemmArgs& args, const TilePlace& place,
                                               TileEpilogue<T::kRows, T::kOutputs>& tile) {
  const EpilogueView& epilogue = args.epilogue;
  const int lane = threadIdx.x % kWarpSize, rows = min(static_cast<int>(epilogue.out_rows) - place.row, T::kRows);
  tile.row = place.row, tile.output = place.output;
  tile.rows = rows, tile.outputs = place.end_output - place.output;
#pragma unroll 4
  for (int i = lane; i < T::kOutputs; i += kWarpSize) {
    const int n = min(place.output + i, place.end_output - 1);
    const float unit = __ldg(args.e4m3_units + n);
    tile.e4m3_units[i] = unit;
    tile.w_scales[i] = T::Decoder::factor(unit) * __ldg(epilogue.w_scales + n);
    tile.bias[i] = epilogue.bias != nullptr ? __ldg(epilogue.bias + n) : 0;
  }
  await_earlier_kernels();
#pragma unroll
  for (int i = 0; i < T::kRows; i += kWarpSize) {
    if (i + lane < rows)
      tile.x_scales[i + lane] = T::kIsE4m3 ? epilogue.x_scales[place.copy_row + place.row + i + lane] : 1;
  }
}

/// Every segment is multiplied; then each shared one is collected.
template <class T>
__device__ __forceinline__ void write_tasks(const PackedGemmArgs& args, SharedStorage<T>& shared) {
  const StreamK& plan = args.plan;
  const int worker = blockIdx.x / T::kCluster;
  Cursor<kTasks> cursor;
  const auto claim = [&]() -> Task<T>& {
    shared.task_done[cursor.stage].wait(cursor.parity ^ 1);
    return shared.tasks[cursor.stage];
  };
  const auto hand_over = [&] {
    shared.task_written[cursor.stage].arrive();
    cursor.advance();
  };
#pragma unroll 1
  for (int collects = 0; collects < 2; ++collects) {
    StreamK::Walk walk(plan, worker);
#pragma unroll 1
    for (StreamK::Segment segment{}; walk.next(plan, segment) && (!collects || plan.is_shared(segment.tile));
         hand_over()) {
      Task<T>& task = claim();
      const int first = collects ? plan.worker_of(segment.tile, 0) : worker;
      task.action = collects                       ? Action::collect_and_store
                    : plan.is_shared(segment.tile) ? Action::multiply_and_post
                                                   : Action::multiply_and_store;
      task.windows = segment.count;
      task.slot = plan.slot(first, segment.tile) * T::kCluster + blockIdx.x % T::kCluster;
      task.rank = worker - first;
      if (collects) task.sharers = plan.worker_of(segment.tile, plan.windows - 1) - first + 1;
      fetch_epilogue<T>(args, place_of<T>(args, segment.tile), task.tile);
    }
  }
  claim().action = Action::stop;
  hand_over();
}

}  // namespace halfbyte::kernels::sm90::packed
