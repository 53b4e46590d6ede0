// A GEMM of E4M3 or bf16 rows with packed FP4 weights. Reading the weights bounds it up to about 64 rows, and the
// tensor cores beyond.
//
// The weight is the MMA's register operand: each maths warpgroup decodes 64 outputs while its last MMAs run. The
// weights start to load while earlier kernels are still running. Blocks are persistent, and cut the tiles of an
// unfilled wave along the columns. With many rows, two blocks share each load of x.
#include "kernels/gpu/sm90/bf16_decoder.cuh"
#include "kernels/gpu/sm90/e4m3_decoder.cuh"
#include "kernels/gpu/sm90/packed_helpers.cuh"
#include "kernels/gpu/sm90/split_k.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

using namespace packed;

/// A maths warpgroup's reader of the ring.
template <class T>
struct Multiplier {
  using Outputs = Sums<float, T::kRows>;
  using Fetched = typename T::Decoder::Fetched;
  using Operands = typename T::Decoder::Operands;

  SharedStorage<T>& shared;
  typename T::Decoder decoder;
  Cursor<T::kStages> cursor{};

  // Starting MMAs holds a warp up until the tensor core takes them, so it fetches the next operands first.
  __device__ __forceinline__ Outputs multiply(int windows) {
    Outputs sums{};
    Fetched fetched = begin_stage();
    Operands first = decoder.decode(fetched);
#pragma unroll 1
    for (; windows > 0; --windows) {
      Outputs short_sums;
      Outputs& window = T::kIsE4m3 ? short_sums : sums;
      if (!T::kIsE4m3) sums.pin();
      int previous = 0;
#pragma unroll
      for (int i = 0; i < kWindowStages; ++i) {
        const int stage = cursor.stage;
        fetched = decoder.fetch(shared.stages[stage].w, shared.table, 1);
        start(window, first, stage, 0, i > 0 || !T::kIsE4m3);
        if (i > 0) {
          await_mmas<1>();
          shared.ring.release(previous);
        }
        const Operands second = decoder.decode(fetched);
        cursor.advance();
        fetched = i + 1 < kWindowStages || windows > 1 ? begin_stage() : Fetched{};
        start(window, second, stage, 1, true);
        await_mmas<1>();
        first = decoder.decode(fetched);
        previous = stage;
      }
      await_mmas<0>();
      window.pin();
      shared.ring.release(previous);
#pragma unroll
      for (int i = 0; i < Outputs::kSize && T::kIsE4m3; ++i) sums[i] += window[i];
      sums.pin();
    }
    return sums;
  }

  __device__ __forceinline__ Fetched begin_stage() {
    shared.ring.await(cursor);
    return decoder.fetch(shared.stages[cursor.stage].w, shared.table, 0);
  }

  __device__ __forceinline__ void start(Outputs& window, Operands w, int stage, int half, bool adds) {
    constexpr int kSteps = T::Decoder::kSteps;
    const uint64_t x =
        advance(describe(shared.stages[stage].x), half * (T::kIsE4m3 ? kInterleavedGroup : sizeof(Box<T::kRows>)));
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(w.steps[i / 4][i % 4])::"memory");
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      decoder.mma(window, w.steps[step], advance(x, 32 * step), adds || step > 0);
    commit_mmas();
  }
};

/// The quads of a slot lie as [octet][warp][lane].
template <class T>
__device__ __forceinline__ float4* split_k_slots(const PackedGemmArgs& args, const Task<T>& task, int warp) {
  return args.split_k + (task.slot * T::kOctets * T::kMathsThreads + warp * kWarpSize + threadIdx.x % kWarpSize);
}

/// The octets in which this thread has a row of x.
template <class T>
__device__ __forceinline__ int live_octets(const Task<T>& task) {
  return (task.tile.rows - quad_row() + kOctetRows - 1) / kOctetRows;
}

template <class T>
__device__ __forceinline__ void post(const PackedGemmArgs& args, const Task<T>& task, const Sums<float, T::kRows>& sums,
                                     int warp) {
  float4* slots = split_k_slots(args, task, warp);
  const int octets = live_octets(task);
#pragma unroll
  for (int octet = 0; octet < T::kOctets; ++octet) {
    if (octet < octets) split_k::post(slots + octet * T::kMathsThreads, quad_of(sums, octet));
  }
}

/// Every sharer of a tile finishes a part of it, adding the segments in their order.
template <class T, int kSendersAtOnce>
__device__ __forceinline__ void collect_in_batches(const PackedGemmArgs& args, const Task<T>& task, int warp) {
  constexpr int kBatch = std::min((T::kOctets + kSendersAtOnce - 1) / kSendersAtOnce, 8);
  const int sharers = task.sharers, piece = warp * sharers + task.rank;
  const QuadWriter writer(args.epilogue, task.tile, piece % T::kMathsWarps);
  float4* slots = split_k_slots(args, task, piece % T::kMathsWarps);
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
    split_k::collect<kBatch, kSendersAtOnce>(slots + octet * T::kMathsThreads, sharers * T::kMathsThreads, live,
                                             T::kCluster * T::kOctets * T::kMathsThreads, sharers, sums);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) writer.store(octet + i * sharers, sums[i], residuals[i]);
  }
}

// Each round of reads takes a microsecond or two, so these shapes let one round do for most numbers of sharers.
template <class T>
__device__ __forceinline__ void collect_and_store(const PackedGemmArgs& args, const Task<T>& task, int warp) {
  if constexpr (T::kRows >= 64) {
    if (task.sharers <= 2) return collect_in_batches<T, 2>(args, task, warp);
    if (task.sharers == 3) return collect_in_batches<T, 3>(args, task, warp);
  }
  collect_in_batches<T, T::kRows >= 128 ? 5 : T::kHasSlabs ? 7 : 12>(args, task, warp);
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
    shared.task_done[cursor.stage].arrive();
    cursor.advance();
    return await();
  }
};

// Collecting, whose lanes part ways, has a loop of its own. Otherwise the compiler doubts that the warp is whole in the
// GEMM, and keeps the ring's addresses in every thread.
template <class T>
__device__ __forceinline__ void run_tasks(const PackedGemmArgs& args, SharedStorage<T>& shared, int warp) {
  shared.table.fill(T::kMathsThreads);
  sync_named(1, T::kMathsThreads);
  await_earlier_kernels();
  Multiplier<T> multiplier{shared, typename T::Decoder(ThreadRows(warp))};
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
__global__ void __maxnreg__(T::kRegisters) multiply_packed_tiles(const __grid_constant__ PackedGemmArgs args) {
  static_assert(sizeof(SharedStorage<T>) <= kMostSharedBytes);
  auto& shared = shared_storage<SharedStorage<T>>();
  if (threadIdx.x == 0) shared.ring.init(T::kMathsWarps, 2);
  if (const unsigned i = threadIdx.x - kWarpSize; i < kTasks) {
    shared.task_written[i].init(kWarpSize);
    shared.task_done[i].init(T::kMathsThreads);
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
    if constexpr (T::kMovesRegisters) give_up_registers<kHelperRegisters>();
    const bool is_first_lane = threadIdx.x % kWarpSize == 0;
    if (warp % 4 == 0 && is_first_lane) load_weights(args, shared);
    if (warp % 4 == 1 && is_first_lane) load_x(args, shared);
    if (warp % 4 == 2) write_tasks(args, shared);
    if (warp % 4 == 3 && is_first_lane && T::kHasSlabs) move_slabs(args, shared);
    __syncwarp();
  } else {
    if constexpr (T::kMovesRegisters)
      claim_registers<(T::kRegisters + (T::kRegisters - kHelperRegisters) / T::kGroups) / 8 * 8>();
    run_tasks(args, shared, warp);
  }
  // A block must outlive its peer's last arrival at its barriers.
  if constexpr (T::kCluster > 1) sync_cluster();
}

template <class T>
PackedVariant variant_of(int window_clocks) {
  return {multiply_packed_tiles<T>, T::kRows,     T::kOutputs,  T::kCluster, T::kThreads,
          sizeof(SharedStorage<T>), T::kHasSlabs, window_clocks};
}

// The clocks of a window are rough figures for an H100, good enough to rank the tiles.
template <Format kFormat>
std::span<const PackedVariant> variants_of(Recipe recipe) {
  using Bf16 = Bf16Decoder<kFormat>;
  using E4m3 = E4m3Decoder<kFormat>;
  static const std::array kWide{
      variant_of<Tile<Bf16, 32, 4, 1, 7, 96>>(5600), variant_of<Tile<Bf16, 64, 2, 1, 8, 128>>(3400),
      variant_of<Tile<Bf16, 128, 2, 2, 4, 144>>(4900), variant_of<Tile<Bf16, 256, 2, 2, 3, 168>>(8600)};
  static const std::array kNarrow{
      variant_of<Tile<E4m3, 16, 4, 1, 10, 88>>(3600), variant_of<Tile<E4m3, 32, 4, 1, 9, 96>>(3900),
      variant_of<Tile<E4m3, 64, 2, 1, 11, 104>>(2200), variant_of<Tile<E4m3, 128, 2, 2, 7, 128>>(3200),
      variant_of<Tile<E4m3, 192, 2, 2, 5, 168>>(4000)};
  return recipe == Recipe::wide ? std::span<const PackedVariant>(kWide) : kNarrow;
}

}  // namespace

std::span<const PackedVariant> packed_variants(Recipe recipe, Format format) {
  return format == Format::nvfp4 ? variants_of<Format::nvfp4>(recipe) : variants_of<Format::mxfp4>(recipe);
}

}  // namespace halfbyte::kernels::sm90
