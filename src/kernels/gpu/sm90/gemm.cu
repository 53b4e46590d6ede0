// A dense GEMM in bf16, f16, int8 or E4M3 with the layer's whole epilogue. At large sizes the GPU's power limit binds
// it.
//
// Persistent blocks take tiles of 128 rows by 256 outputs, 128 bytes of depth at a time. Two blocks with the same
// outputs form a cluster, and each loads half of the weights for both. A LoRA is a few more bf16 stages
// on the same ring, added to the scaled sums in the same registers.
#include <algorithm>

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/packed_epilogue.cuh"
#include "kernels/gpu/sm80/tile_order.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

constexpr int kMathsGroups = 2;
constexpr int kMathsWarps = 4 * kMathsGroups;
constexpr int kThreads = (kMathsGroups + 1) * kWarpgroupSize;
constexpr int kCluster = 2;
constexpr int kRows = 64 * kMathsGroups;
constexpr int kOutputs = kGemmOutputs;
constexpr int kHalf = kOutputs / 2;
constexpr int kStages = 4;
constexpr int kBandTiles = 8;             // best of 4, 8 and 16 on an H100 at H3's shapes
constexpr int kSlabCols = kBoxBytes / 2;  // results leave in slabs of 16 rows by this

struct Stage {
  Box<64> x[kMathsGroups];
  Box<kHalf> w[2];
};

struct SharedStorage {
  Stage stages[kStages];
  Box<16> slabs[kMathsWarps][2];
  float2 output_pairs[kMathsGroups][kOutputs / 2];  ///< the weights' scales, and then the biases
  Ring<kStages, kCluster> ring;
};
static_assert(sizeof(SharedStorage) <= kMostSharedBytes);

struct GemmArgs {
  CUtensorMap x, w, lora_input, lora_weight, out;
  EpilogueView epilogue;
  int outputs, group_outputs;
  int depth_stages, lora_stages;
  int row_tiles, output_tiles;  ///< a row tile is a whole cluster's
};

struct Tile {
  int row, out_col;
  int halves[2];  ///< the first weight row of each half. With SwiGLU they are gate and value.

  __device__ Tile(const GemmArgs& args, int index) {
    const BandedTile place(index, kBandTiles, args.row_tiles, args.output_tiles);
    const int across = place.band % 2 == 0 ? place.across : args.output_tiles - 1 - place.across;
    row = (place.down * kCluster + blockIdx.x % kCluster) * kRows;
    out_col = across * (args.epilogue.swiglu ? kHalf : kOutputs);
    halves[0] = out_col;
    halves[1] = out_col + (args.epilogue.swiglu ? args.outputs / 2 : kHalf);
  }
};

template <class Work>
__device__ __forceinline__ void for_each_tile(const GemmArgs& args, Work work) {
  for (int index = blockIdx.x / kCluster; index < args.row_tiles * args.output_tiles; index += gridDim.x / kCluster)
    work(Tile(args, index));
}

__device__ void load_tiles(const GemmArgs& args, SharedStorage& shared) {
  const int half = blockIdx.x % kCluster;
  Cursor<kStages> cursor;
  for_each_tile(args, [&](const Tile& tile) {
    const int group_byte = tile.out_col / args.group_outputs * args.depth_stages * kBoxBytes;
    for (int depth = 0; depth < args.depth_stages + args.lora_stages; ++depth, cursor.advance()) {
      const bool is_lora = depth >= args.depth_stages;
      const int byte = (is_lora ? depth - args.depth_stages : depth) * kBoxBytes;
      Stage& stage = shared.stages[cursor.stage];
      Barrier& filled = shared.ring.claim(cursor, sizeof(Stage));
      load_box(stage.x, is_lora ? args.lora_input : args.x, group_byte + byte, tile.row, filled);
      load_box<kCluster>(&stage.w[half], is_lora ? args.lora_weight : args.w, byte,
                         half == 0 ? tile.halves[0] : tile.halves[1], filled);
    }
  });
}

using Outputs = Sums<float, kOutputs>;

/// A maths warpgroup's reader of the ring.
template <DType kHalves>
struct Multiplier {
  SharedStorage& shared;
  int group;
  Cursor<kStages> cursor{};

  /// Starts the MMAs of the next stage, and returns that stage.
  template <class Number>
  __device__ __forceinline__ int start_stage(Sums<Number, kOutputs>& sums, bool adds) {
    const int stage = cursor.stage;
    const uint64_t x = describe(&shared.stages[stage].x[group]);
    const uint64_t w = describe(shared.stages[stage].w);
    shared.ring.await(cursor);
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) {
      if constexpr (std::is_integral_v<Number>) {
        mma_int8(sums, advance(x, 32 * step), advance(w, 32 * step), adds || step > 0);
      } else {
        mma_halves<kHalves>(sums, advance(x, 32 * step), advance(w, 32 * step), adds || step > 0);
      }
    }
    commit_mmas();
    cursor.advance();
    return stage;
  }

  /// Runs `count` stages into `sums`, each queued behind the one before. The first stands outside the loop so that
  /// the compiler sees that it overwrites the sums; otherwise it keeps a second set alive.
  template <class Number>
  __device__ __forceinline__ void accumulate(Sums<Number, kOutputs>& sums, int count, bool adds) {
    if (adds) sums.pin();
    int running = start_stage(sums, adds);
#pragma unroll 1
    for (int started = 1; started < count; ++started) {
      const int queued = start_stage(sums, true);
      await_mmas<1>();
      shared.ring.release(running);
      running = queued;
    }
    await_mmas<0>();
    sums.pin();
    shared.ring.release(running);
  }

  /// Each stage's sum moves to f32 registers, while the other warpgroup keeps the tensor cores busy.
  __device__ __forceinline__ void accumulate_e4m3(Outputs& sums, int count) {
    sums = {};
    for (int done = 0; done < count; ++done, cursor.advance()) {
      const uint64_t x = describe(&shared.stages[cursor.stage].x[group]);
      shared.ring.await(cursor);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint64_t w = describe(&shared.stages[cursor.stage].w[half]);
        Sums<float, kHalf> part;
        begin_mmas();
#pragma unroll
        for (int step = 0; step < kStepsPerBox; ++step)
          mma_e4m3(part, advance(x, 32 * step), advance(w, 32 * step), step > 0);
        commit_mmas();
        await_mmas<0>();
        part.pin();
        if (half == 1) shared.ring.release(cursor.stage);
#pragma unroll
        for (int i = 0; i < part.kSize; ++i) sums[half * part.kSize + i] += part[i];
        sums.pin();
      }
    }
  }

  template <DType kOperand>
  __device__ __forceinline__ Outputs multiply(int count) {
    Outputs y;
    if constexpr (kOperand == DType::i8) {
      Sums<int32_t, kOutputs> exact;
      accumulate(exact, count, false);
#pragma unroll
      for (int i = 0; i < y.kSize; ++i) y[i] = static_cast<float>(exact[i]);
    } else if constexpr (kOperand == DType::e4m3) {
      accumulate_e4m3(y, count);
    } else {
      accumulate(y, count, false);
    }
    return y;
  }
};

/// A warp's 16 rows of a tile, from sums to global memory. It is made before the GEMM, so that what it loads
/// arrives in the meantime.
template <DType kHalves>
class Finisher {
 public:
  __device__ Finisher(const GemmArgs& args, SharedStorage& shared, const Tile& tile, int group)
      : args_(args),
        epilogue_(args.epilogue),
        shared_(shared),
        tile_(tile),
        group_(group),
        lane_(threadIdx.x % kWarpSize),
        warp_(threadIdx.x / kWarpSize),
        first_row_(tile.row + warp_ * 16) {
    w_scales_ = own_pair(epilogue_.w_scales);
    if (epilogue_.bias != nullptr) biases_ = own_pair(epilogue_.bias);
#pragma unroll
    for (int h = 0; h < 2; ++h)
      x_scales_[h] = epilogue_.x_scales != nullptr ? epilogue_.x_scales[row(lane_ / 4 + 8 * h)] : 1;
    if (epilogue_.gate) table_row_ = epilogue_.table_rows[row(lane_ % 16)];
#pragma unroll
    for (int i = 0; i < 2 && epilogue_.base; ++i)
      prefetch_to_l2(epilogue_.base.at<uint16_t>(row(lane_ % 16), out_col(2 * i + lane_ / 16, 0)));
  }

  __device__ __forceinline__ void scale(Outputs& y) const {
    const float2* w_scales = share(w_scales_);
#pragma unroll
    for (int i = 0; i < y.kSize; i += 2) {
      const float2 pair = w_scales[i / 4 * 4 + lane_ % 4];
      y[i] = y[i] * pair.x * x_scales_[i / 2 % 2];
      y[i + 1] = y[i + 1] * pair.y * x_scales_[i / 2 % 2];
    }
  }

  __device__ __forceinline__ void store(Outputs& y) const {
    if (epilogue_.bias != nullptr) {
      const float2* biases = share(biases_);
#pragma unroll
      for (int i = 0; i < y.kSize; i += 2) {
        const float2 pair = biases[i / 4 * 4 + lane_ % 4];
        y[i] += pair.x, y[i + 1] += pair.y;
      }
    }
    uint32_t pairs[kOutputs / 4];
#pragma unroll
    for (int i = 0; i < kOutputs / 4; ++i) pairs[i] = pack_halves<kHalves>(y[2 * i], y[2 * i + 1]);
    if (epilogue_.swiglu) return store_swiglu(pairs);
    if (epilogue_.base) return store_with_residual(pairs);
#pragma unroll
    for (int slab = 0; slab < kOutputs / kSlabCols; ++slab) send(fill(pairs, slab), slab);
  }

 private:
  using Pairs = uint32_t[kOutputs / 4];

  // Indices outside the matrices are clamped; TMA drops the results that they give.
  __device__ int row(int offset) const { return min(first_row_ + offset, static_cast<int>(epilogue_.out_rows) - 1); }
  __device__ int weight_row(int col) const {
    return min((col < kHalf ? tile_.halves[0] : tile_.halves[1]) + col % kHalf, args_.outputs - 1);
  }
  __device__ int out_col(int slab, int piece) const {
    return min(tile_.out_col + slab * kSlabCols + piece * 8, args_.outputs - 8);
  }

  /// Each thread loads the values of two outputs, and the warpgroup then shares them.
  __device__ __forceinline__ float2 own_pair(const float* values) const {
    const int col = threadIdx.x % kWarpgroupSize * 2;
    return make_float2(values[weight_row(col)], values[weight_row(col + 1)]);
  }
  __device__ __forceinline__ const float2* share(float2 own) const {
    float2* pairs = shared_.output_pairs[group_];
    sync_named(1 + group_, kWarpgroupSize);
    pairs[threadIdx.x % kWarpgroupSize] = own;
    sync_named(1 + group_, kWarpgroupSize);
    return pairs;
  }

  __device__ __forceinline__ Box<16>& fill(const Pairs& pairs, int slab) const {
    Box<16>& box = shared_.slabs[warp_][slab % 2];
    if (lane_ == 0) await_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* four = &pairs[slab * 16 + 4 * i];
      store_matrices(box.at(lane_ % 16, 2 * i + lane_ / 16), four[0], four[1], four[2], four[3]);
    }
    return box;
  }

  __device__ __forceinline__ void send(Box<16>& box, int slab) const {
    publish_to_tma();
    __syncwarp();
    if (lane_ == 0) store_box(&box, args_.out, (tile_.out_col + slab * kSlabCols) * 2, first_row_);
  }

  __device__ __forceinline__ void store_swiglu(Pairs& pairs) const {
#pragma unroll
    for (int slab = 0; slab < kHalf / kSlabCols; ++slab) {
#pragma unroll
      for (int i = slab * 16; i < slab * 16 + 16; ++i) pairs[i] = swiglu_pair<kHalves>(pairs[i], pairs[i + kHalf / 4]);
      send(fill(pairs, slab), slab);
    }
  }

  // In shared memory a slab is row-major, so the residual and its gate can be read 16 bytes at a time.
  __device__ __forceinline__ void store_with_residual(const Pairs& pairs) const {
    constexpr int kSlabs = kOutputs / kSlabCols;
    const int piece = lane_ % 8;
    uint4 bases[kSlabs][4];
#pragma unroll
    for (int i = 0; i < kSlabs * 4; ++i) {
      bases[i / 4][i % 4] = *reinterpret_cast<const uint4*>(
          epilogue_.base.at<uint16_t>(row(i % 4 * 4 + lane_ / 8), out_col(i / 4, piece)));
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint4 gates[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        gates[i] = epilogue_.eight_gates(shuffle_from(table_row_, i * 4 + lane_ / 8), out_col(slab, piece));
      Box<16>& box = fill(pairs, slab);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4& target = *box.at(i * 4 + lane_ / 8, piece);
        target = add_gated_eight<kHalves>(bases[slab][i], gates[i], target);
      }
      send(box, slab);
    }
  }

  const GemmArgs& args_;
  const EpilogueView& epilogue_;
  SharedStorage& shared_;
  const Tile& tile_;
  int group_, lane_, warp_, first_row_;
  int table_row_ = 0;
  float2 w_scales_, biases_{};
  float x_scales_[2];
};

template <DType kOperand>
__device__ void multiply_tiles(const GemmArgs& args, SharedStorage& shared, int group) {
  constexpr DType kHalves = kOperand == DType::f16 ? kOperand : DType::bf16;
  Multiplier<kHalves> multiplier{shared, group};
  for_each_tile(args, [&](const Tile& tile) {
    const Finisher<kHalves> finisher(args, shared, tile, group);
    Outputs y = multiplier.template multiply<kOperand>(args.depth_stages);
    finisher.scale(y);
    if (args.lora_stages > 0) multiplier.accumulate(y, args.lora_stages, true);
    finisher.store(y);
  });
  await_stores<0>();
}

template <DType kOperand>
__global__ void __launch_bounds__(kThreads, 1) gemm_tiles(const __grid_constant__ GemmArgs args) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x == 0) shared.ring.init(kMathsWarps);
  publish_barriers();
  await_earlier_kernels();
  const int group = warpgroup_index();
  if (group == kMathsGroups) {
    give_up_registers<40>();
    if (threadIdx.x % kWarpgroupSize == 0) load_tiles(args, shared);
    __syncwarp();
  } else {
    claim_registers<232>();
    multiply_tiles<kOperand>(args, shared, group);
  }
  // A block must outlive its peer's last arrival at its barriers.
  sync_cluster();
}

}  // namespace

void gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out) {
  const DType operand = x.values.dtype();
  ctx.note_use(operand == DType::i8     ? "sm90.gemm_int8"
               : operand == DType::e4m3 ? "sm90.gemm_e4m3"
               : operand == DType::f16  ? "sm90.gemm_f16"
                                        : "sm90.gemm_bf16");
  const auto stages = [](const Tensor& matrix) {
    return static_cast<int>(ceil_div(matrix.cols() * element_bytes(matrix.dtype()), kBoxBytes));
  };
  const auto outputs = static_cast<int>(w.values.rows());
  const auto row_tiles = static_cast<int>(ceil_div(out.rows(), kCluster * kRows));
  const auto output_tiles = static_cast<int>(ceil_div(outputs, kOutputs));
  const GemmArgs args{make_tensor_map(x.values, kRows),
                      make_tensor_map(w.values, kHalf),
                      make_tensor_map(epilogue.lora_input, kRows),
                      make_tensor_map(epilogue.lora_weight, kHalf),
                      make_tensor_map(out, 16),
                      {x.scales, w.scales, epilogue, out},
                      outputs,
                      static_cast<int>(outputs / std::max<int64_t>(1, x.values.cols() / w.values.cols())),
                      stages(w.values),
                      stages(epilogue.lora_input),
                      row_tiles,
                      output_tiles};
  const int clusters = std::min(row_tiles * output_tiles, ctx.gpu().multiprocessors / kCluster);
  launch(ctx,
         operand == DType::i8     ? gemm_tiles<DType::i8>
         : operand == DType::e4m3 ? gemm_tiles<DType::e4m3>
         : operand == DType::f16  ? gemm_tiles<DType::f16>
                                  : gemm_tiles<DType::bf16>,
         {.blocks_x = clusters * kCluster,
          .threads = kThreads,
          .shared_bytes = sizeof(SharedStorage),
          .cluster_x = kCluster},
         args);
}

}  // namespace halfbyte::kernels::sm90
