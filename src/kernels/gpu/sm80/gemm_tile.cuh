// A tile of a dense GEMM on `mma.sync`, from its operands to the layer's whole epilogue, so that no 32-bit sum reaches
// memory. A block has 8 warps of 64 rows by 64 outputs, in the 99 KB of shared memory that every GPU has.
#pragma once

#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/packed_epilogue.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/tile_order.cuh"

namespace halfbyte::kernels::sm80::gemm_tile {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 64;
constexpr int kSixteens = kWarpRows / 16;
constexpr int kWarpOutputs = 64;
constexpr int kEights = kWarpOutputs / 8;
constexpr int kStepBytes = 32;  // the depth of one MMA
constexpr int kStageBytes = 64;
constexpr int kStages = 4;
constexpr int kSteps = kStageBytes / kStepBytes;
constexpr int kPieces = kStageBytes / 16;
constexpr int kCopyRows = kThreads / kPieces;
constexpr int kBandTiles = 16;

template <int kTileOutputs>
struct TileShape {
  static constexpr int kOutputs = kTileOutputs;
  static constexpr int kWarpsAcross = kOutputs / kWarpOutputs;
  static constexpr int kRows = kWarps / kWarpsAcross * kWarpRows;
  static constexpr int kXCopies = kRows / kCopyRows;
  static constexpr int kWCopies = kOutputs / kCopyRows;
};

/// The rows of x and then those of w. Pieces of 16 bytes are swizzled, so that `load_matrices` touches each bank
/// once.
template <class Shape>
struct Stage {
  uint4 pieces[Shape::kRows + Shape::kOutputs][kPieces];

  __device__ __forceinline__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8 / (8 / kPieces)]; }
};
template <class Shape>
struct Stages {
  Stage<Shape> ring[kStages];
};

struct GemmArgs {
  Rows x, w;
  int depth_bytes;
  EpilogueView epilogue;
  int outputs, row_tiles, output_tiles;

  template <class Shape>
  static GemmArgs of(const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out) {
    return {x.values,
            w.values,
            static_cast<int>(w.values.cols() * element_bytes(w.values.dtype())),
            {x.scales, w.scales, epilogue, out},
            static_cast<int>(w.values.rows()),
            static_cast<int>(ceil_div(out.rows(), Shape::kRows)),
            static_cast<int>(ceil_div(w.values.rows(), Shape::kOutputs))};
  }
  template <class Shape>
  Grid grid() const {
    return {.blocks_x = int64_t{row_tiles} * output_tiles, .threads = kThreads, .shared_bytes = sizeof(Stages<Shape>)};
  }
};

template <class Shape>
struct Tile {
  int row, out_col;

  __device__ explicit Tile(const GemmArgs& args) {
    const BandedTile place(blockIdx.x, kBandTiles, args.row_tiles, args.output_tiles);
    row = place.down * Shape::kRows;
    out_col = place.across * (args.epilogue.swiglu ? Shape::kOutputs / 2 : Shape::kOutputs);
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

/// The first of the rows that a thread copies, which are `kCopyRows` apart, and where it starts in them.
__device__ __forceinline__ int copied_row() { return threadIdx.x / kPieces; }
__device__ __forceinline__ int copied_byte() { return threadIdx.x % kPieces * 16; }

/// A thread's share of the copies to shared memory. `Input` has `start(target, is_inside)` and `advance()` for the
/// rows of x. Outputs outside the matrix repeat the last one.
template <class Shape, class Input>
class Copier {
 public:
  __device__ Copier(const GemmArgs& args, const Tile<Shape>& tile, const Input& x, const Rows& w, int depth_bytes)
      : x_(x), w_(w.data + copied_byte()), bytes_left_(depth_bytes - copied_byte()) {
#pragma unroll
    for (int i = 0; i < Shape::kWCopies; ++i)
      w_offsets_[i] = min(tile.output(args, copied_row() + i * kCopyRows), args.outputs - 1) * w.stride_bytes;
  }

  /// Starts the next stage. Beyond the depth it writes zeros.
  __device__ __forceinline__ void start(Stage<Shape>& stage) {
    uint4* target = stage.at(copied_row(), threadIdx.x % kPieces);
    x_.start(target, bytes_left_ > 0);
#pragma unroll
    for (int i = 0; i < Shape::kWCopies; ++i)
      copy_async(target + (Shape::kRows + i * kCopyRows) * kPieces, w_ + w_offsets_[i], bytes_left_ > 0);
    commit_copies();
    bytes_left_ -= kStageBytes;
    if (bytes_left_ > 0) x_.advance(), w_ += kStageBytes;
  }

 private:
  Input x_;
  const char* w_;
  int bytes_left_;
  uint32_t w_offsets_[Shape::kWCopies];
};

/// A warp's operands of one step.
template <class Shape>
struct Fragments {
  uint32_t x[kSixteens][4], w[kEights / 2][4];

  __device__ __forceinline__ void load(Stage<Shape>& stage, int step) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const uint4* xs = stage.at(lane % 16, 2 * step + lane / 16) + warp / Shape::kWarpsAcross * kWarpRows * kPieces;
    const uint4* ws = stage.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) +
                      (Shape::kRows + warp % Shape::kWarpsAcross * kWarpOutputs) * kPieces;
#pragma unroll
    for (int i = 0; i < kEights / 2; ++i) load_matrices(w[i], ws + i * 16 * kPieces);
#pragma unroll
    for (int i = 0; i < kSixteens; ++i) load_matrices(x[i], xs + i * 16 * kPieces);
  }

  template <DType kHalves, class Number>
  __device__ __forceinline__ void multiply(Number (&sums)[kSixteens][kEights][4]) const {
#pragma unroll
    for (int i = 0; i < kSixteens * kEights; ++i) {
      const int m = i / kEights, n = m % 2 == 0 ? i % kEights : kEights - 1 - i % kEights;
      if constexpr (std::is_integral_v<Number>) {
        mma_int8(sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
      } else {
        mma_halves<kHalves>(sums[m][n], x[m], w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

// Each step's operands are loaded during the step before. The block meets ahead of a stage's last step: all have then
// read that stage, and the next one has arrived.
template <DType kHalves, class Number, class Shape, class Input>
__device__ __forceinline__ void accumulate(Number (&sums)[kSixteens][kEights][4], Copier<Shape, Input> copier,
                                           int depth_bytes) {
  Stage<Shape>* ring = shared_storage<Stages<Shape>>().ring;
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copier.start(ring[stage]);
  await_copies<kStages - 2>();
  __syncthreads();
  Fragments<Shape> fragments[2];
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
      fragments[step % 2].template multiply<kHalves>(sums);
    }
  }
  await_copies<0>();
}

/// A thread's share of a tile: in each of its rows, 8 outputs of each of two runs.
template <class Shape, DType kHalves>
class Finisher {
 public:
  using Values = float[kSixteens][kEights][4];

  __device__ Finisher(const GemmArgs& args, const Tile<Shape>& tile) : args_(args), epilogue_(args.epilogue) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    first_row_ = tile.row + warp / Shape::kWarpsAcross * kWarpRows + lane / 4;
#pragma unroll
    for (int run = 0; run < 2; ++run)
      outputs_[run] = tile.first_output(args, warp % Shape::kWarpsAcross * 2 + run) + lane % 4 * 8;
  }

  template <class Number>
  __device__ __forceinline__ void scale(const Number (&sums)[kSixteens][kEights][4], Values& y) const {
    float x_scales[2 * kSixteens];
#pragma unroll
    for (int r = 0; r < 2 * kSixteens; ++r) x_scales[r] = std::is_integral_v<Number> ? epilogue_.x_scales[row(r)] : 1;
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
        return pack_halves<kHalves>(y[r / 2][4 * run + n][r % 2 * 2], y[r / 2][4 * run + n][r % 2 * 2 + 1]);
      };
      results[r][run] = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
    if (epilogue_.swiglu) {
#pragma unroll
      for (auto& [gates, values] : results) gates = swiglu_of_eight<kHalves>(gates, values);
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
      results[r][run] = add_gated_eight<kHalves>(
          base, epilogue_.eight_gates(epilogue_.gate ? epilogue_.table_rows[row(r)] : 0, output(run)), results[r][run]);
    }
  }

  const GemmArgs& args_;
  const EpilogueView& epilogue_;
  int first_row_, outputs_[2];
};

}  // namespace halfbyte::kernels::sm80::gemm_tile
