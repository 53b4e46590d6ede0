// A product of E4M3 rows with packed FP4 weights, for any number of rows. Reading the weights bounds it up to about
// 64 rows, and the tensor cores beyond.
//
// The weight is the MMA's register operand: each maths warpgroup decodes 64 outputs while its last MMAs run. One warp
// loads x; another the weights, which it starts on while earlier kernels are still running; a third hands the maths
// warps their tasks; a fourth sends their results off. Blocks are persistent, and cut the tiles of an unfilled wave
// along the columns. With many rows, two blocks share each load of x.
#include "kernels/gpu/sm90/e4m3_decoder.cuh"
#include "kernels/gpu/sm90/mail.cuh"
#include "kernels/gpu/sm90/packed_gemm.cuh"
#include "kernels/gpu/sm90/packed_outputs.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

constexpr int kWindowStages = kWindowCols / kBoxBytes;
constexpr int kBandTiles = 12;
constexpr int kTasks = 2;

template <int kRowsIn, int kGroupsIn, int kClusterIn, int kStagesIn>
struct Tile {
  static constexpr int kRows = kRowsIn, kGroups = kGroupsIn, kCluster = kClusterIn, kStages = kStagesIn;
  static constexpr int kOutputs = kGroupOutputs * kGroups, kOctets = kRows / kOctetRows;
  static constexpr int kMathsThreads = kGroups * kWarpgroupSize, kMathsWarps = kMathsThreads / kWarpSize;
  static constexpr int kThreads = kMathsThreads + kWarpgroupSize;
  static constexpr bool kMovesRegisters = kRows * kGroups >= 256, kHasSlabs = kRows >= 64;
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
    Box<T::kRows / T::kCluster> x[T::kCluster];
    PackedStage<T::kOutputs / kTileRows> w;
  };
  Stage stages[T::kStages];
  Box<T::kRows> slabs[T::kHasSlabs ? T::kGroups : 1];
  MagnitudeTable table;
  Task<T> tasks[kTasks];
  Ring<T::kStages, T::kCluster> ring;
  Barrier weights_landed[T::kStages];
  Barrier slabs_ready, slabs_filled;
  Barrier task_written[kTasks], task_done[kTasks];
};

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
    const int first = tile / (kBandTiles * args.output_tiles) * kBandTiles;
    const int within = tile - first * args.output_tiles, height = min(kBandTiles, args.row_tiles - first);
    row_tile = first + within % height;
    tile = within / height;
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
    load_box<T::kCluster>(&x[part], args.x, depth * kBoxBytes,
                          place.copy_row + place.row + part * (T::kRows / T::kCluster),
                          shared.ring.claim(cursor, sizeof(x)));
    cursor.advance();
  });
}

/// Asking for a whole ring at once would only queue in L2, where it would hold up the kernel that x is waiting for.
template <class T>
__device__ __forceinline__ void load_weights(const PackedGemmArgs& args, SharedStorage<T>& shared) {
  const int scale_bytes = kTileRows * kBoxBytes / (args.is_nvfp4 ? kNvfp4Block : kMxBlock);
  const uint64_t policy = args.row_tiles == 1 ? kEvictFirst : kEvictNormally;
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
    Barrier& landed = shared.weights_landed[newest.stage];
    const int tile = place.output / kTileRows;
    shared.ring.drained[newest.stage].wait(newest.parity ^ 1);
    landed.arrive_expecting(sizeof(w.codes) + T::kOutputs / kTileRows * scale_bytes);
    load_lines(w.codes, args.codes, 0, depth * kBoxBytes / kCodesPerWord, tile, landed, policy);
    load_lines(w.scales, args.scales, depth * scale_bytes, 0, tile, landed, policy);
    newest.advance();
    if (++in_flight == args.stages_in_flight) pass_on_oldest();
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
    tile.w_scales[i] = unit * __ldg(epilogue.w_scales + n);
    tile.bias[i] = epilogue.bias != nullptr ? __ldg(epilogue.bias + n) : 0;
  }
  await_earlier_kernels();
#pragma unroll
  for (int i = 0; i < T::kRows; i += kWarpSize) {
    if (i + lane < rows) tile.x_scales[i + lane] = epilogue.x_scales[place.copy_row + place.row + i + lane];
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

/// A maths warpgroup's reader of the ring.
template <class T>
struct Multiplier {
  using Outputs = Sums<float, T::kRows>;

  SharedStorage<T>& shared;
  E4m3Decoder decoder;
  Cursor<T::kStages> cursor{};

  __device__ __forceinline__ Outputs multiply(int windows) {
    Outputs sums{};
    E4m3Operands first = begin_stage();
#pragma unroll 1
    for (; windows > 0; --windows) {
      Outputs window;
      int previous = 0;
#pragma unroll
      for (int i = 0; i < kWindowStages; ++i) {
        const int stage = cursor.stage;
        start(window, first, stage, 0, i > 0);
        if (i > 0) {
          await_mmas<1>();
          shared.ring.release(previous);
        }
        start(window, decoder.decode(shared.stages[stage].w, shared.table, 1), stage, 1, true);
        await_mmas<1>();
        cursor.advance();
        previous = stage;
        if (i + 1 < kWindowStages || windows > 1) first = begin_stage();
      }
      await_mmas<0>();
      window.pin();
      shared.ring.release(previous);
#pragma unroll
      for (int i = 0; i < Outputs::kSize; ++i) sums[i] += window[i];
      sums.pin();
    }
    return sums;
  }

  __device__ __forceinline__ E4m3Operands begin_stage() {
    shared.ring.await(cursor);
    return decoder.decode(shared.stages[cursor.stage].w, shared.table, 0);
  }

  __device__ __forceinline__ void start(Outputs& window, E4m3Operands w, int stage, int half, bool adds) {
    const uint64_t x = advance(describe(shared.stages[stage].x), half * kInterleavedGroup);
#pragma unroll
    for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(w.steps[i / 4][i % 4])::"memory");
    begin_mmas();
    mma_e4m3(window, w.steps[0], x, adds);
    mma_e4m3(window, w.steps[1], advance(x, 32), true);
    commit_mmas();
  }
};

/// The quads of a slot lie as [octet][warp][lane].
template <class T>
__device__ __forceinline__ float4* mail_of(const PackedGemmArgs& args, const Task<T>& task, int warp) {
  return args.mail + (task.slot * T::kOctets * T::kMathsThreads + warp * kWarpSize + threadIdx.x % kWarpSize);
}

/// The octets in which this thread has a row of x.
template <class T>
__device__ __forceinline__ int live_octets(const Task<T>& task) {
  return (task.tile.rows - quad_row() + kOctetRows - 1) / kOctetRows;
}

template <class T>
__device__ __forceinline__ void post(const PackedGemmArgs& args, const Task<T>& task, const Sums<float, T::kRows>& sums,
                                     int warp) {
  float4* slots = mail_of(args, task, warp);
  const int octets = live_octets(task);
#pragma unroll
  for (int octet = 0; octet < T::kOctets; ++octet) {
    if (octet < octets) mail::post(slots + octet * T::kMathsThreads, quad_of(sums, octet));
  }
}

/// Every sharer of a tile finishes a part of it, adding the segments in their order.
template <class T>
__device__ __forceinline__ void collect_and_store(const PackedGemmArgs& args, const Task<T>& task, int warp) {
  constexpr int kBatch = T::kRows >= 64 ? 4 : 1;
  constexpr int kSendersAtOnce = T::kRows >= 64 ? (T::kGroups == 4 ? 3 : 4) : 12;
  const int sharers = task.sharers, piece = warp * sharers + task.rank;
  const QuadWriter writer(args.epilogue, task.tile, piece % T::kMathsWarps);
  float4* slots = mail_of(args, task, piece % T::kMathsWarps);
  const int octets = live_octets(task);
#pragma unroll 1
  for (int octet = piece / T::kMathsWarps; octet < octets; octet += kBatch * sharers) {
    int live = 0;
    uint2 residuals[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      residuals[i] = writer.load_residual(octet + i * sharers);
      live += octet + i * sharers < octets;
    }
    float4 sums[kBatch] = {};
    mail::collect<kBatch, kSendersAtOnce>(slots + octet * T::kMathsThreads, sharers * T::kMathsThreads, live,
                                          T::kCluster * T::kOctets * T::kMathsThreads, sharers, sums);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) writer.store(octet + i * sharers, sums[i], residuals[i]);
  }
}

/// A maths warp's reader of the tasks.
template <class T>
struct TaskReader {
  SharedStorage<T>& shared;
  Cursor<kTasks> cursor{};

  __device__ const Task<T>& task() const { return shared.tasks[cursor.stage]; }
  __device__ __forceinline__ Action await() const {
    shared.task_written[cursor.stage].wait(cursor.parity);
    __syncwarp();
    return static_cast<Action>(shuffle_from(static_cast<int>(task().action), 0));
  }
  __device__ __forceinline__ Action finish_and_await() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) shared.task_done[cursor.stage].arrive();
    cursor.advance();
    return await();
  }
};

// Collecting, whose lanes part ways, has a loop of its own. Otherwise the compiler doubts that the warp is whole in the
// product, and keeps the ring's addresses in every thread.
template <class T>
__device__ __forceinline__ void run_tasks(const PackedGemmArgs& args, SharedStorage<T>& shared, int warp) {
  shared.table.fill(args.is_nvfp4, T::kMathsThreads);
  sync_named(1, T::kMathsThreads);
  await_earlier_kernels();
  Multiplier<T> multiplier{shared, {args.is_nvfp4, warp}};
  TaskReader<T> reader{shared};
  Action action = reader.await();
  [[maybe_unused]] int slab_parity = 0;
#pragma unroll 1
  for (; action >= Action::multiply_and_store; action = reader.finish_and_await()) {
    const Task<T>& task = reader.task();
    multiplier.decoder.set_units(*reinterpret_cast<const float2*>(task.tile.e4m3_units + quad_output(warp)));
    const auto sums = multiplier.multiply(shuffle_from(task.windows, 0));
    if (action == Action::multiply_and_post) {
      post(args, task, sums, warp);
    } else if constexpr (T::kHasSlabs) {
      shared.slabs_ready.wait(slab_parity);
      slab_parity ^= 1;
      fill_slab(shared.slabs[warp / 4], task.tile, sums, warp, static_cast<bool>(args.epilogue.base));
      shared.slabs_filled.arrive();
    } else {
      QuadWriter(args.epilogue, task.tile, warp).store_all(sums);
    }
  }
#pragma unroll 1
  for (; action != Action::stop; action = reader.finish_and_await()) collect_and_store(args, reader.task(), warp);
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) multiply_packed_e4m3(const __grid_constant__ PackedGemmArgs args) {
  static_assert(sizeof(SharedStorage<T>) <= kMostSharedBytes);
  auto& shared = shared_storage<SharedStorage<T>>();
  if (threadIdx.x == 0) shared.ring.init(T::kMathsWarps, 2);
  if (const unsigned i = threadIdx.x - kWarpSize; i < kTasks) {
    shared.task_written[i].init(kWarpSize);
    shared.task_done[i].init(T::kMathsWarps);
  }
  if (const unsigned i = threadIdx.x - 2 * kWarpSize; i < T::kStages) shared.weights_landed[i].init(1);
  if (threadIdx.x == 3 * kWarpSize) {
    shared.slabs_ready.init(1);
    shared.slabs_filled.init(T::kMathsThreads);
    prefetch_map(args.codes), prefetch_map(args.scales), prefetch_map(args.x);
  }
  publish_barriers();
  const int warp = shuffle_from(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warpgroup_index() == T::kGroups) {
    let_later_kernels_start();
    if constexpr (T::kMovesRegisters) give_up_registers<T::kGroups == 2 ? 40 : 32>();
    const bool is_first_lane = threadIdx.x % kWarpSize == 0;
    if (warp % 4 == 0 && is_first_lane) load_weights(args, shared);
    if (warp % 4 == 1 && is_first_lane) load_x(args, shared);
    if (warp % 4 == 2) write_tasks(args, shared);
    if (warp % 4 == 3 && is_first_lane && T::kHasSlabs) move_slabs(args, shared);
    __syncwarp();
  } else {
    if constexpr (T::kMovesRegisters) claim_registers<T::kGroups == 2 ? 232 : T::kGroups == 3 ? 160 : 112>();
    run_tasks(args, shared, warp);
  }
  // A block must outlive its twin's last arrival at its barriers.
  if constexpr (T::kCluster > 1) sync_cluster();
}

template <class T>
PackedVariant variant_of(int window_clocks) {
  return {multiply_packed_e4m3<T>,  T::kRows,     T::kOutputs,  T::kCluster, T::kThreads,
          sizeof(SharedStorage<T>), T::kHasSlabs, window_clocks};
}

}  // namespace

std::span<const PackedVariant> packed_variants() {
  static const std::array kVariants{variant_of<Tile<16, 4, 1, 10>>(3600), variant_of<Tile<64, 2, 1, 11>>(2400),
                                    variant_of<Tile<128, 2, 2, 7>>(3200), variant_of<Tile<192, 2, 2, 5>>(4000)};
  return kVariants;
}

}  // namespace halfbyte::kernels::sm90
