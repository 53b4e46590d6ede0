// A product of E4M3 rows with packed FP4 weights, for any number of rows. Reading the weights bounds it up to about
// 100 rows, and the tensor cores beyond.
//
// The weight is the MMA's register operand: each maths warpgroup decodes 64 outputs while its last MMAs run. One warp
// loads x and another the weights, which it starts on while earlier kernels are still running. Blocks are persistent,
// and cut the tiles of an unfilled wave along the columns. With many rows, two blocks share each load of x.

#include "core/cuda_check.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/e4m3_decoder.cuh"
#include "kernels/gpu/sm90/packed_outputs.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/stream_k.h"

namespace halfbyte::kernels::sm90 {
namespace {

/// Sums move from the tensor core's short accumulator to f32 after each window.
constexpr int kWindowStages = 2;
constexpr int kWindowCols = kWindowStages * kBoxBytes;
constexpr int kBandTiles = 12;
constexpr int kMostBlockSums = 192 * 128;

template <int kRowsIn, int kGroupsIn, int kClusterIn, int kStagesIn, int kResidentIn>
struct Tile {
  static constexpr int kRows = kRowsIn, kGroups = kGroupsIn, kCluster = kClusterIn, kStages = kStagesIn;
  static constexpr int kResident = kResidentIn;  ///< with 2, the next product's weights load beside this one's
  static constexpr int kOutputs = 64 * kGroups;  ///< of one block
  static constexpr int kMathsThreads = kGroups * kWarpgroupSize, kMathsWarps = kMathsThreads / kWarpSize;
  static constexpr bool kMovesRegisters = kRows * kGroups >= 256 && kResident == 1;
  static constexpr int kThreads = kMathsThreads + (kMovesRegisters ? kWarpgroupSize : 2 * kWarpSize);
  static constexpr int kOctets = kRows / kOctetRows;
  static_assert(kRows * kOutputs <= kMostBlockSums);
};

template <class T>
struct SharedStorage {
  struct alignas(1024) Stage {
    Box<T::kRows / T::kCluster> x[T::kCluster];
    PackedStage<T::kOutputs / kTileRows> w;
  };
  Stage stages[T::kStages];
  MagnitudeTable table;
  Ring<T::kStages, T::kCluster> ring;
};

struct PackedGemmArgs {
  CUtensorMap x, codes, scales;
  EpilogueView epilogue;
  const float* e4m3_units;
  float4* mail;
  StreamK plan;
  int row_tiles, output_tiles;
  int tile_ends[Partitions::kMost], output_ends[Partitions::kMost];
  bool is_nvfp4;
  uint64_t weight_policy;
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

template <class T, class Work>
__device__ __forceinline__ void for_each_segment(const PackedGemmArgs& args, Work work) {
  StreamK::Walk walk(args.plan, blockIdx.x / T::kCluster);
#pragma unroll 1
  for (StreamK::Segment segment{}; walk.next(args.plan, segment);) work(segment);
}

template <class T>
__device__ __forceinline__ void load_stages(const PackedGemmArgs& args, SharedStorage<T>& shared, bool loads_x) {
  constexpr int kTiles = T::kOutputs / kTileRows;
  const int scale_bytes = kTileRows * kBoxBytes / (args.is_nvfp4 ? kNvfp4Block : kMxBlock);
  const int part = blockIdx.x % T::kCluster;
  Cursor<T::kStages> cursor;
  if (loads_x) {
    prefetch_map(args.x);
    await_earlier_kernels();
  }
  for_each_segment<T>(args, [&](const StreamK::Segment& segment) {
    const TilePlace place = place_of<T>(args, segment.tile);
    const int row = loads_x ? place.copy_row + place.row + part * (T::kRows / T::kCluster) : place.output / kTileRows;
    const int end = (segment.first + segment.count) * kWindowStages;
#pragma unroll 1
    for (int depth = segment.first * kWindowStages; depth < end; ++depth, cursor.advance()) {
      auto& stage = shared.stages[cursor.stage];
      Barrier& filled =
          shared.ring.claim(cursor, loads_x ? sizeof(stage.x) : sizeof(stage.w.codes) + kTiles * scale_bytes);
      if (loads_x) {
        load_box<T::kCluster>(&stage.x[part], args.x, depth * kBoxBytes, row, filled);
      } else {
        load_lines(stage.w.codes, args.codes, 0, depth * kBoxBytes / kCodesPerWord, row, filled, args.weight_policy);
        load_lines(stage.w.scales, args.scales, depth * scale_bytes, 0, row, filled, args.weight_policy);
      }
    }
  });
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

/// The quads of one segment of one block lie as [octet][warp][lane].
template <class T>
__device__ __forceinline__ float4* mail_of(const PackedGemmArgs& args, int worker, int tile, int warp) {
  const int block = args.plan.slot(worker, tile) * T::kCluster + blockIdx.x % T::kCluster;
  return args.mail + (block * T::kOctets * T::kMathsThreads + warp * kWarpSize + threadIdx.x % kWarpSize);
}

/// The octets in which this thread has a row of x.
template <class T>
__device__ __forceinline__ int live_octets(const PackedGemmArgs& args, const TilePlace& place) {
  return min(T::kOctets,
             (static_cast<int>(args.epilogue.out_rows) - place.thread_row(0) + kOctetRows - 1) / kOctetRows);
}

/// Every sharer of a tile finishes a part of it, adding the segments in their order.
template <class T>
__device__ __forceinline__ void finish_shared_tile(const PackedGemmArgs& args, int tile, int warp) {
  constexpr int kBatch = T::kRows >= 128 ? 4 : T::kRows >= 64 ? 2 : 1, kSendersAtOnce = kBatch == 1 ? 8 : 4;
  const int first = args.plan.worker_of(tile, 0);
  const int sharers = args.plan.worker_of(tile, args.plan.windows - 1) - first + 1;
  const int piece = warp * sharers + blockIdx.x / T::kCluster - first;
  const TilePlace place = place_of<T>(args, tile);
  const QuadWriter writer(args.epilogue, args.e4m3_units, place, piece % T::kMathsWarps);
  float4* slots = mail_of<T>(args, first, tile, piece % T::kMathsWarps);
  const int octets = live_octets<T>(args, place);
#pragma unroll 1
  for (int octet = piece / T::kMathsWarps; octet < octets; octet += kBatch * sharers) {
    int live = 0;
    QuadWriter::Operands operands[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      operands[i] = writer.load(octet + i * sharers);
      live += octet + i * sharers < octets;
    }
    float4 sums[kBatch] = {};
    mail::collect<kBatch, kSendersAtOnce>(slots + octet * T::kMathsThreads, sharers * T::kMathsThreads, live,
                                          T::kCluster * T::kOctets * T::kMathsThreads, sharers, sums);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < live && args.epilogue.out.is_bf16) writer.store<true>(octet + i * sharers, sums[i], operands[i]);
      if (i < live && !args.epilogue.out.is_bf16) writer.store<false>(octet + i * sharers, sums[i], operands[i]);
    }
  }
}

template <class T>
__device__ __forceinline__ void multiply_segments(const PackedGemmArgs& args, SharedStorage<T>& shared, int warp) {
  const int worker = blockIdx.x / T::kCluster;
  shared.table.fill(args.is_nvfp4, T::kMathsThreads);
  sync_named(1, T::kMathsThreads);
  Multiplier<T> multiplier{shared, {args.is_nvfp4, warp}};
  for_each_segment<T>(args, [&](const StreamK::Segment& segment) {
    const TilePlace early = place_of<T>(args, segment.tile);
    const int output = min(early.thread_output(warp), early.end_output - 2);
    prefetch_to_l2(args.epilogue.w_scales + output);
    multiplier.decoder.set_units(load_pair(args.e4m3_units, output));
    await_earlier_kernels();
    __syncwarp();
    const auto sums = multiplier.multiply(segment.count);
    int tile = segment.tile;
    // Working the place out again leaves its registers to the product.
    asm volatile("" : "+r"(tile));
    const TilePlace place = place_of<T>(args, tile);
    if (args.plan.is_shared(segment.tile)) {
      float4* slots = mail_of<T>(args, worker, tile, warp);
      const int octets = live_octets<T>(args, place);
#pragma unroll
      for (int octet = 0; octet < T::kOctets; ++octet) {
        if (octet < octets) mail::post(slots + octet * T::kMathsThreads, quad_of(sums, octet));
      }
    } else {
      QuadWriter(args.epilogue, args.e4m3_units, place, warp).store_all(sums);
    }
    // Without these two the compiler doubts that the warp is whole, and keeps the ring's addresses in every thread.
    __syncwarp();
  });
  StreamK::Walk walk(args.plan, worker);
#pragma unroll 1
  for (StreamK::Segment segment{}; walk.next(args.plan, segment) && args.plan.is_shared(segment.tile);)
    finish_shared_tile<T>(args, segment.tile, warp);
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kResident)
    multiply_packed_e4m3(const __grid_constant__ PackedGemmArgs args) {
  static_assert(T::kResident * (sizeof(SharedStorage<T>) + 1024) <= kMostSharedBytes + 1024);
  auto& shared = shared_storage<SharedStorage<T>>();
  if (threadIdx.x == 0) shared.ring.init(T::kMathsWarps, 2);
  publish_barriers();
  const int warp = shuffle_from(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warpgroup_index() == T::kGroups) {
    let_later_kernels_start();
    if constexpr (T::kMovesRegisters) give_up_registers<T::kGroups == 2 ? 40 : 32>();
    if (warp < T::kMathsWarps + 2 && threadIdx.x % kWarpSize == 0) load_stages(args, shared, warp > T::kMathsWarps);
    __syncwarp();
  } else {
    if constexpr (T::kMovesRegisters) claim_registers<T::kGroups == 2 ? 232 : T::kGroups == 3 ? 160 : 112>();
    multiply_segments(args, shared, warp);
  }
  // A block must outlive its twin's last arrival at its barriers.
  if constexpr (T::kCluster > 1) sync_cluster();
}

struct Variant {
  void (*kernel)(PackedGemmArgs);
  int rows, outputs, cluster, threads, shared_bytes;

  template <class T>
  static Variant of() {
    return {multiply_packed_e4m3<T>, T::kRows, T::kOutputs, T::kCluster, T::kThreads, sizeof(SharedStorage<T>)};
  }
};

/// A variant's tiles over one product, and its cheapest plan for them.
struct Tiling {
  Variant variant;
  int row_tiles;
  std::array<int, Partitions::kMost> tile_ends{}, output_ends{};
  PricedStreamK priced{};

  Tiling(const Variant& variant, const Prepared& x, const QuantMatrix& w, int multiprocessors)
      : variant(variant), row_tiles(static_cast<int>(ceil_div(x.rows, variant.rows))) {
    for (int p = 0, tiles = 0, begin = 0; p < Partitions::kMost; begin = output_ends[p++]) {
      output_ends[p] = static_cast<int>(p + 1 < x.partitions.count ? x.partitions.ends[p] : w.rows);
      tile_ends[p] = tiles += static_cast<int>(ceil_div(output_ends[p] - begin, variant.outputs * variant.cluster));
    }
    priced = plan_stream_k(row_tiles * tile_ends.back(), static_cast<int>(ceil_div(w.cols, kWindowCols)),
                           multiprocessors / variant.cluster, costs(x.rows));
  }

  // Fitted on an H100 at the shapes of Qwen 27B and DeepSeek-V4-Pro.
  StreamKCosts costs(int64_t rows) const {
    const double weights = variant.outputs * kWindowCols;
    const double live_sums = std::min<double>(rows, variant.rows) * variant.outputs;
    return {weights * std::max(variant.rows + 24, 100) / 4096, weights * variant.cluster / 3200 / row_tiles,
            1000 + live_sums / 4};
  }
};

Tiling choose_tiling(const Prepared& x, const QuantMatrix& w, int multiprocessors) {
  static const std::array kVariants{Variant::of<Tile<16, 4, 1, 10, 1>>(), Variant::of<Tile<64, 4, 1, 8, 1>>(),
                                    Variant::of<Tile<128, 2, 2, 8, 1>>(), Variant::of<Tile<128, 3, 2, 7, 1>>(),
                                    Variant::of<Tile<192, 2, 2, 6, 1>>(), Variant::of<Tile<192, 2, 1, 6, 1>>()};
  return {kVariants[x.rows <= 16 ? 0 : x.rows <= 64 ? 1 : x.rows <= 256 ? 2 : 4], x, w, multiprocessors};
}

/// Kept for the context's life, since a recorded step points into it.
float4* mail_of(Context& ctx) {
  struct Mail {
    Tensor slots;
  };
  Tensor& slots = ctx.backend_state<Mail>().slots;
  if (!slots) {
    const Tensor fresh = Tensor::empty({2 * ctx.card().multiprocessors, kMostBlockSums}, DType::f32, ctx.device());
    // On a stream that stands apart, because the context's may be recording.
    cudaStream_t stream = nullptr;
    gpu::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    const gpu::Stream owner(stream, [](void* made) { cudaStreamDestroy(static_cast<cudaStream_t>(made)); });
    gpu::check(cudaMemsetAsync(fresh.data(), 0xFF, fresh.bytes(), stream), "clearing the partial sums");
    gpu::synchronize(owner);
    slots = fresh;
  }
  return slots.data<float4>();
}

}  // namespace

void packed_gemm(Context& ctx, const Product& product) {
  const auto& [x, w, epilogue, out] = product;
  ctx.note_use("sm90.packed_gemm");
  const Tiling tiling = choose_tiling(x, w, ctx.card().multiprocessors);
  const Variant& variant = tiling.variant;
  const int tiles = variant.outputs / kTileRows;
  const int scale_bytes = static_cast<int>(kTileRows * kBoxBytes / w.block_cols);
  PackedGemmArgs args{make_tensor_map(x.values, variant.rows / variant.cluster),
                      make_lined_map(w.codes, {kBoxBytes, kBoxBytes, kBoxBytes / kCodesPerWord, tiles}),
                      make_lined_map(w.block_scales, {w.block_scales.cols(), scale_bytes, 1, tiles}),
                      {x.row_scales, w.global_scales, epilogue, out},
                      w.e4m3_units.data<float>(),
                      mail_of(ctx),
                      tiling.priced.plan,
                      tiling.row_tiles,
                      tiling.tile_ends.back()};
  std::ranges::copy(tiling.tile_ends, args.tile_ends);
  std::ranges::copy(tiling.output_ends, args.output_ends);
  args.is_nvfp4 = w.format == Format::nvfp4;
  args.weight_policy = tiling.row_tiles == 1 ? kEvictFirst : kEvictNormally;
  launch(ctx, variant.kernel,
         {.blocks_x = int64_t{args.plan.workers} * variant.cluster,
          .threads = variant.threads,
          .shared_bytes = variant.shared_bytes,
          .cluster_x = variant.cluster},
         args);
}

}  // namespace halfbyte::kernels::sm90
