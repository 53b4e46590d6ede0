// What the warps of a packed GEMM's block share.
#pragma once

#include "kernels/gpu/sm90/packed_gemm.cuh"
#include "kernels/gpu/sm90/packed_outputs.cuh"
#include "kernels/gpu/sm90/packed_stage.cuh"

namespace halfbyte::kernels::sm90::packed {

constexpr int kWindowStages = kWindowCols / kStageCols;
constexpr int kBandTiles = 12;
constexpr int kTasks = 2;
constexpr int kStagesInFlight = 3;  // of weights; the best of 2 to 8 on an H100
constexpr int kHelperRegisters = 32;

/// A block starts with `kRegisters` a thread. What it leaves of the multiprocessor's lets the next quantiser start
/// early.
template <class DecoderIn, int kRowsIn, int kGroupsIn, int kClusterIn, int kStagesIn, int kRegistersIn>
struct Tile {
  using Decoder = DecoderIn;
  static constexpr bool kIsE4m3 = Decoder::kInputBytes == 1;
  static constexpr int kRegisters = kRegistersIn;
  static constexpr int kRows = kRowsIn, kGroups = kGroupsIn, kCluster = kClusterIn, kStages = kStagesIn;
  static constexpr int kOutputs = kGroupOutputs * kGroups, kOctets = kRows / kOctetRows;
  static constexpr int kMathsThreads = kGroups * kWarpgroupSize, kMathsWarps = kMathsThreads / kWarpSize;
  static constexpr int kThreads = kMathsThreads + kWarpgroupSize;
  static constexpr bool kMovesRegisters = kRows >= 64, kHasSlabs = kRows >= 64 && kRows < 256;
  static_assert(kRows * kOutputs <= kMostBlockSums);
};

enum class Action { stop, collect_and_store, multiply_and_store, multiply_and_post };

template <class T>
struct Task {
  TileEpilogue<T::kRows, T::kOutputs> tile;
  Action action;
  int windows;
  int slot;           ///< where to post, or the first to collect
  int sharers, rank;  ///< of the blocks that collect this tile
};

template <class T>
struct SharedStorage {
  struct alignas(1024) Stage {
    Box<T::kRows / T::kCluster> x[T::Decoder::kInputBytes][T::kCluster];
    PackedStage<T::kOutputs / kTileRows> w;
  };
  Stage stages[T::kStages];
  Box<T::kHasSlabs ? T::kRows : kOctetRows> slabs[T::kHasSlabs ? T::kGroups : 1];
  typename T::Decoder::Table table;
  Task<T> tasks[kTasks];
  Ring<T::kStages, T::kCluster> ring;
  Barrier weights_landed[T::kStages];
  Barrier slabs_ready, slabs_filled;
  Barrier task_written[kTasks], task_done[kTasks];
};

}  // namespace halfbyte::kernels::sm90::packed
