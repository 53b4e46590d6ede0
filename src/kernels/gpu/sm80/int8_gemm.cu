// A dense int8 GEMM on `mma.sync`, with the layer's whole epilogue, so that no 32-bit sum reaches memory. Bound by the
// tensor cores.
//
// A block of 2 x 4 warps takes a tile of 256 outputs, in the 99 KB of shared memory that every GPU has. A LoRA is a few
// more bf16 stages, added to the scaled sums in the same registers.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/bf16_epilogue.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kWarpsAcross = 4;
constexpr int kThreads = 2 * kWarpsAcross * kWarpSize;
constexpr int kSixteens = 4;  // of rows in a warp
constexpr int kRows = 2 * 16 * kSixteens;
constexpr int kWarpOutputs = 64;
constexpr int kOutputs = kWarpsAcross * kWarpOutputs;
constexpr int kEights = kWarpOutputs / 8;
constexpr int kStepBytes = 32;  // the depth of one MMA
constexpr int kStageBytes = 64;
constexpr int kStages = 4;
constexpr int kSteps = kStageBytes / kStepBytes;
constexpr int kPieces = kStageBytes / 16;
constexpr int kCopyRows = kThreads / kPieces;
constexpr int kXCopies = kRows / kCopyRows;
constexpr int kWCopies = kOutputs / kCopyRows;
constexpr int kBandTiles = 16;

struct GemmArgs {
  Rows x, w;
  int depth_bytes;
  EpilogueView epilogue;
  int outputs, row_tiles, output_tiles;
};

/// The rows of x and then those of w. Pieces of 16 bytes are swizzled, so that `load_matrices` touches each bank
/// once.
struct Stage {
  uint4 pieces[kRows + kOutputs][kPieces];

  __device__ __forceinline__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8 / (8 / kPieces)]; }
};
struct Stages {
  Stage ring[kStages];
};

struct Tile {
  int row, out_col;

  // Tiles go down a band of rows before they go across, so the blocks at work share operands that stay in L2.
  __device__ explicit Tile(const GemmArgs& args) {
    const int band = blockIdx.x / (kBandTiles * args.output_tiles);
    const int within = blockIdx.x - band * kBandTiles * args.output_tiles;
    const int height = min(kBandTiles, args.row_tiles - band * kBandTiles);
    row = (band * kBandTiles + within % height) * kRows;
    out_col = within / height * (args.epilogue.swiglu ? kOutputs / 2 : kOutputs);
  }

  /// The first output of the tile's `run`-th 32, of which a warp has two. With SwiGLU they are gate and value.
  __device__ __forceinline__ int first_output(const GemmArgs& args, int run) const {
    return args.epilogue.swiglu ? out_col + run / 2 * 32 + run % 2 * (args.outputs / 2) : out_col + run * 32;
  }

  /// The weights of a run are ordered so that each thread ends up with 8 neighbouring outputs.
  __device__ __forceinline__ int output(const GemmArgs& args, int slot) const {
    return first_output(args, slot / 32) + slot % 8 / 2 * 8 + slot % 32 / 8 * 2 + slot % 2;
  }
};

/// A thread's share of the copies to shared memory. Rows outside the matrices repeat the last one.
class Copier {
 public:
  __device__ Copier(const GemmArgs& args, const Tile& tile, const Rows& x, const Rows& w, int depth_bytes)
      : row_(threadIdx.x / kPieces),
        piece_(threadIdx.x % kPieces),
        x_(x.at<char>(tile.row, piece_ * 16)),
        w_(w.data + piece_ * 16),
        bytes_left_(depth_bytes - piece_ * 16) {
    const int last_row = static_cast<int>(args.epilogue.out_rows) - 1 - tile.row;
#pragma unroll
    for (int i = 0; i < kXCopies; ++i) x_offsets_[i] = min(row_ + i * kCopyRows, last_row) * x.stride_bytes;
#pragma unroll
    for (int i = 0; i < kWCopies; ++i)
      w_offsets_[i] = min(tile.output(args, row_ + i * kCopyRows), args.outputs - 1) * w.stride_bytes;
  }

  /// Starts the next stage. Beyond the depth it writes zeros.
  __device__ __forceinline__ void start(Stage& stage) {
    uint4* target = stage.at(row_, piece_);
#pragma unroll
    for (int i = 0; i < kXCopies; ++i)
      copy_async(target + i * kCopyRows * kPieces, x_ + x_offsets_[i], bytes_left_ > 0);
#pragma unroll
    for (int i = 0; i < kWCopies; ++i)
      copy_async(target + (kRows + i * kCopyRows) * kPieces, w_ + w_offsets_[i], bytes_left_ > 0);
    commit_copies();
    bytes_left_ -= kStageBytes;
    if (bytes_left_ > 0) x_ += kStageBytes, w_ += kStageBytes;
  }

 private:
  int row_, piece_;
  const char *x_, *w_;
  int bytes_left_;
  uint32_t x_offsets_[kXCopies], w_offsets_[kWCopies];
};

/// A warp's operands of one step.
struct Fragments {
  uint32_t x[kSixteens][4], w[kEights / 2][4];

  __device__ __forceinline__ void load(Stage& stage, int step) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const uint4* xs = stage.at(lane % 16, 2 * step + lane / 16) + warp / kWarpsAcross * (kRows / 2) * kPieces;
    const uint4* ws = stage.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) +
                      (kRows + warp % kWarpsAcross * kWarpOutputs) * kPieces;
#pragma unroll
    for (int i = 0; i < kEights / 2; ++i) load_matrices(w[i], ws + i * 16 * kPieces);
#pragma unroll
    for (int i = 0; i < kSixteens; ++i) load_matrices(x[i], xs + i * 16 * kPieces);
  }

  template <class Number>
  __device__ __forceinline__ void multiply(Number (&sums)[kSixteens][kEights][4]) const {
#pragma unroll
    for (int i = 0; i < kSixteens * kEights; ++i) {
      const int m = i / kEights, n = m % 2 == 0 ? i % kEights : kEights - 1 - i % kEights;
      if constexpr (std::is_integral_v<Number>) {
        mma_int8(sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
      } else {
        mma_bf16(sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

// Each step's operands are loaded during the step before. The block meets ahead of a stage's last step: all have then
// read that stage, and the next one has arrived.
template <class Number>
__device__ __forceinline__ void accumulate(Number (&sums)[kSixteens][kEights][4], Copier copier, int depth_bytes) {
  Stage* ring = shared_storage<Stages>().ring;
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copier.start(ring[stage]);
  await_copies<kStages - 2>();
  __syncthreads();
  Fragments fragments[2];
  fragments[0].load(ring[0], 0);
  int reading = 0, writing = kStages - 1;
#pragma unroll 1
  for (int done = 0; done < depth_bytes; done += kStageBytes) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step + 1 == kSteps) {
        await_copies<kStages - 2>();
        __syncthreads();
        writing = reading;
        reading = reading + 1 == kStages ? 0 : reading + 1;
      }
      fragments[(step + 1) % 2].load(ring[reading], (step + 1) % kSteps);
      if (step == 0) copier.start(ring[writing]);
      fragments[step % 2].multiply(sums);
    }
  }
  await_copies<0>();
}

/// A thread's share of a tile: in each of its rows, 8 outputs of each of two runs.
class Finisher {
 public:
  using Values = float[kSixteens][kEights][4];

  __device__ Finisher(const GemmArgs& args, const Tile& tile) : args_(args), epilogue_(args.epilogue) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    first_row_ = tile.row + warp / kWarpsAcross * (kRows / 2) + lane / 4;
#pragma unroll
    for (int run = 0; run < 2; ++run)
      outputs_[run] = tile.first_output(args, warp % kWarpsAcross * 2 + run) + lane % 4 * 8;
  }

  __device__ __forceinline__ void scale(const int32_t (&sums)[kSixteens][kEights][4], Values& y) const {
    float x_scales[2 * kSixteens];
#pragma unroll
    for (int r = 0; r < 2 * kSixteens; ++r) x_scales[r] = epilogue_.x_scales[row(r)];
    for_each_output(epilogue_.w_scales, [&](int r, int n, int e, float w_scale) {
      y[r / 2][n][r % 2 * 2 + e] = static_cast<float>(sums[r / 2][n][r % 2 * 2 + e]) * w_scale * x_scales[r];
    });
  }

  __device__ __forceinline__ void store(Values& y) const {
    if (epilogue_.bias != nullptr)
      for_each_output(epilogue_.bias, [&](int r, int n, int e, float bias) { y[r / 2][n][r % 2 * 2 + e] += bias; });
    uint4 results[2 * kSixteens][2];
#pragma unroll
    for (int i = 0; i < 4 * kSixteens; ++i) {
      const int r = i / 2, run = i % 2;
      const auto pair = [&](int n) {
        return pack_bf16(y[r / 2][4 * run + n][r % 2 * 2], y[r / 2][4 * run + n][r % 2 * 2 + 1]);
      };
      results[r][run] = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
    if (epilogue_.swiglu) {
#pragma unroll
      for (auto& [gates, values] : results) gates = swiglu_of_eight(gates, values);
    } else if (epilogue_.base) {
      add_residual(results);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSixteens; ++i) {
      const int r = i / 2, run = i % 2;
      // The values' run of a SwiGLU lies beyond the result's columns.
      if (first_row_ + 8 * r < epilogue_.out_rows && outputs_[run] < epilogue_.out_cols)
        *reinterpret_cast<uint4*>(epilogue_.out.at<uint16_t>(first_row_ + 8 * r, outputs_[run])) = results[r][run];
    }
  }

 private:
  __device__ int row(int r) const { return min(first_row_ + 8 * r, static_cast<int>(epilogue_.out_rows) - 1); }
  __device__ int output(int run) const { return min(outputs_[run], args_.outputs - 8); }

  template <class Use>
  __device__ __forceinline__ void for_each_output(const float* values, Use use) const {
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const float value = values[output(i / 8) + i % 8];
#pragma unroll
      for (int r = 0; r < 2 * kSixteens; ++r) use(r, i / 2, i % 2, value);
    }
  }

  __device__ __forceinline__ void add_residual(uint4 (&results)[2 * kSixteens][2]) const {
#pragma unroll
    for (int i = 0; i < 4 * kSixteens; ++i) {
      const int r = i / 2, run = i % 2;
      const uint4 base = *reinterpret_cast<const uint4*>(epilogue_.base.at<uint16_t>(row(r), output(run)));
      results[r][run] = add_gated_eight(
          base, epilogue_.eight_gates(epilogue_.gate ? epilogue_.table_rows[row(r)] : 0, output(run)), results[r][run]);
    }
  }

  const GemmArgs& args_;
  const EpilogueView& epilogue_;
  int first_row_, outputs_[2];
};

__global__ void __launch_bounds__(kThreads, 1) int8_tiles(const __grid_constant__ GemmArgs args) {
  await_earlier_kernels();
  const Tile tile(args);
  int32_t sums[kSixteens][kEights][4] = {};
  accumulate(sums, Copier(args, tile, args.x, args.w, args.depth_bytes), args.depth_bytes);
  const Finisher finisher(args, tile);
  Finisher::Values y;
  finisher.scale(sums, y);
  if (const int lora_bytes = 2 * args.epilogue.rank; lora_bytes > 0) {
    __syncthreads();
    accumulate(y, Copier(args, tile, args.epilogue.lora_input, args.epilogue.lora_weight, lora_bytes), lora_bytes);
  }
  finisher.store(y);
}

}  // namespace

void int8_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
               const Tensor& out) {
  ctx.note_use("sm80.gemm_int8");
  const auto outputs = static_cast<int>(w.values.rows());
  const auto row_tiles = static_cast<int>(ceil_div(out.rows(), kRows));
  const auto output_tiles = static_cast<int>(ceil_div(outputs, kOutputs));
  launch(ctx, int8_tiles,
         {.blocks_x = int64_t{row_tiles} * output_tiles, .threads = kThreads, .shared_bytes = sizeof(Stages)},
         GemmArgs{x.values,
                  w.values,
                  static_cast<int>(w.values.cols()),
                  {x.scales, w.scales, epilogue, out},
                  outputs,
                  row_tiles,
                  output_tiles});
}

}  // namespace halfbyte::kernels::sm80
