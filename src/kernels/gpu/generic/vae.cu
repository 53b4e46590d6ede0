// The VAEs' operations between their GEMMs. All are bound by memory.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/halves.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/vae_formulas.h"

namespace halfbyte::kernels {
namespace {

using namespace vae;

constexpr int kThreads = 256;
constexpr int kElementsPerBlock = 8 * kThreads;

__host__ __device__ int rows_per_block(int cols) { return cols < kElementsPerBlock ? kElementsPerBlock / cols : 1; }

// A block takes whole rows, however narrow they are.
template <class Formula>
__global__ void __launch_bounds__(kThreads) for_each_element(const Formula formula) {
  await_earlier_kernels();
  const int cols = static_cast<int>(formula.cols);
  const int64_t first = int64_t{blockIdx.x} * rows_per_block(cols);
  const int count = static_cast<int>(min(int64_t{rows_per_block(cols)}, formula.rows - first)) * cols;
  for (int i = threadIdx.x; i < count; i += kThreads) formula(first + i / cols, i % cols);
}

struct InBlocks {
  template <class Formula>
  static void run(Context& ctx, const Formula& formula) {
    launch(ctx, for_each_element<Formula>,
           {.blocks_x = ceil_div(formula.rows, rows_per_block(static_cast<int>(formula.cols))), .threads = kThreads},
           formula);
  }
};

/// Columns are counted in pieces.
template <class Piece>
struct Unfold {
  int64_t rows, cols;
  Rows x, out;
  Taps taps;
  int first, tap_cols;

  __device__ void operator()(int64_t row, int col) const {
    const int64_t source = taps.source(first + static_cast<int>(row), col / tap_cols);
    *out.at<Piece>(row, col) = source < 0 ? Piece{} : *x.at<Piece>(source, col % tap_cols);
  }
};

template <class Piece>
void unfold_pieces(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) {
  const auto tap_cols = static_cast<int>(x.cols() * element_bytes(x.dtype()) / sizeof(Piece));
  InBlocks::run(ctx, Unfold<Piece>{out.rows(), window.taps() * tap_cols, x, out, Taps(window), static_cast<int>(first),
                                   tap_cols});
}

/// One value, or four that are loaded together.
template <int kWidth>
struct Run {
  float values[kWidth];

  Run() = default;
  __device__ __forceinline__ Run(const Elements& x, int64_t row, int col) {
    if constexpr (kWidth == 1) {
      values[0] = x.load(row, col);
    } else if (x.dtype == DType::f32) {
      const float4 four = *reinterpret_cast<const float4*>(at<float>(x, row, col));
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    } else if (x.dtype == DType::f16) {
      load_halves<DType::f16, kWidth>(at<uint16_t>(x, row, col), values);
    } else {
      load_halves<DType::bf16, kWidth>(at<uint16_t>(x, row, col), values);
    }
  }

  __device__ __forceinline__ void store(const Elements& x, int64_t row, int col) const {
    if constexpr (kWidth == 1) {
      x.store(row, col, values[0]);
    } else if (x.dtype == DType::f32) {
      *reinterpret_cast<float4*>(at<float>(x, row, col)) = make_float4(values[0], values[1], values[2], values[3]);
    } else if (x.dtype == DType::f16) {
      store_halves<DType::f16, kWidth>(values, at<uint16_t>(x, row, col));
    } else {
      store_halves<DType::bf16, kWidth>(values, at<uint16_t>(x, row, col));
    }
  }

 private:
  template <class Element>
  __device__ __forceinline__ static Element* at(const Elements& x, int64_t row, int col) {
    return static_cast<Element*>(x.data) + row * x.stride + col;
  }
};

constexpr int kSlabRows = 16;

/// For each slab of a frame and each run of a group's channels: the mean, and the sum of squared distances from it.
/// Columns are counted in runs.
struct Slabs {
  int64_t rows, cols;
  Elements x;
  float2* moments;
  int frame_rows, frame_slabs, run_width;

  __device__ int rows_in(int slab) const { return min(kSlabRows, frame_rows - slab * kSlabRows); }
};

template <int kWidth>
struct MeasureSlabs : Slabs {
  __device__ void operator()(int64_t index, int col) const {
    const int slab = static_cast<int>(index) % frame_slabs, count = rows_in(slab);
    const int64_t first = int64_t{static_cast<int>(index) / frame_slabs} * frame_rows + slab * kSlabRows;
    Run<kWidth> runs[kSlabRows];
#pragma unroll
    for (int i = 0; i < kSlabRows; ++i) runs[i] = {x, first + min(i, count - 1), col * kWidth};
    const auto total = [&](auto function) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kSlabRows * kWidth; ++i)
        sum += i / kWidth < count ? function(runs[i / kWidth].values[i % kWidth]) : 0;
      return sum;
    };
    const float mean = total([](float value) { return value; }) / (count * kWidth);
    moments[index * cols + col] =
        make_float2(mean, total([&](float value) { return (value - mean) * (value - mean); }));
  }
};

/// Columns are counted in runs, which lie within a group.
template <int kWidth>
struct NormalizeRuns {
  int64_t rows, cols;
  NormalizeGroups formula;

  __device__ void operator()(int64_t row, int run) const {
    const int col = run * kWidth;
    const float* statistics = formula.statistics_of(row, col);
    Run<kWidth> x(formula.x, row, col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) x.values[i] = formula.activate(x.values[i], statistics, col + i);
    x.store(formula.out, row, col);
  }
};

struct JoinArgs {
  Slabs slabs;
  float2* statistics;
  int groups;
  float eps;
};

// A block takes one group of one frame.
__global__ void __launch_bounds__(kThreads) join_slabs(const JoinArgs args) {
  await_earlier_kernels();
  const Slabs& slabs = args.slabs;
  const int cols = static_cast<int>(slabs.cols) / args.groups;
  const float2* moments = slabs.moments + int64_t{blockIdx.x / args.groups} * slabs.frame_slabs * slabs.cols +
                          blockIdx.x % args.groups * cols;
  const auto mean_of = [&](auto function) {
    float sum = 0;
    for (int i = threadIdx.x; i < slabs.frame_slabs * cols; i += kThreads)
      sum += function(moments[i / cols * slabs.cols + i % cols],
                      static_cast<float>(slabs.rows_in(i / cols) * slabs.run_width));
    return reduce_block<Sum>(sum) / (static_cast<float>(slabs.frame_rows) * cols * slabs.run_width);
  };
  const float mean = mean_of([](float2 own, float count) { return count * own.x; });
  __syncthreads();
  const float variance =
      mean_of([&](float2 own, float count) { return own.y + count * (own.x - mean) * (own.x - mean); });
  if (threadIdx.x == 0) args.statistics[blockIdx.x] = make_float2(mean, 1 / sqrtf(variance + args.eps));
}

template <int kWidth>
void normalize_groups(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm, const Tensor& out) {
  const int64_t frames = x.rows() / frame_rows, frame_slabs = ceil_div(frame_rows, kSlabRows), runs = x.cols() / kWidth;
  const Tensor moments = ctx.empty({frames * frame_slabs, runs, 2}, DType::f32);
  const Tensor statistics = ctx.empty({frames * norm.groups, 2}, DType::f32);
  const Slabs slabs{
      moments.rows(), runs, x, moments.data<float2>(), static_cast<int>(frame_rows), static_cast<int>(frame_slabs),
      kWidth};
  InBlocks::run(ctx, MeasureSlabs<kWidth>{slabs});
  launch(ctx, join_slabs, {.blocks_x = statistics.rows(), .threads = kThreads},
         JoinArgs{slabs, statistics.data<float2>(), static_cast<int>(norm.groups), norm.eps});
  InBlocks::run(ctx, NormalizeRuns<kWidth>{x.rows(), runs, {x, frame_rows, norm, statistics, out}});
}

struct UpdateArgs {
  Elements stream, y, scales, gain, out;
  int cols;
  float eps;
};

// A block takes a row. The norm reads back what the same thread has just written, which is still in the cache.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) update_rows(const UpdateArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float squares = 0;
  for (int col = threadIdx.x * kWidth; col < args.cols; col += blockDim.x * kWidth) {
    Run<kWidth> x(args.stream, row, col);
    if (args.y.data != nullptr) {
      const Run<kWidth> y(args.y, row, col), scales(args.scales, 0, col);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) x.values[i] = fmaf(scales.values[i], y.values[i], x.values[i]);
      x.store(args.stream, row, col);
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  }
  if (args.gain.data == nullptr) return;
  const float inverse_rms = 1 / sqrtf(reduce_block<Sum>(squares) / args.cols + args.eps);
  for (int col = threadIdx.x * kWidth; col < args.cols; col += blockDim.x * kWidth) {
    Run<kWidth> x(args.stream, row, col);
    const Run<kWidth> gain(args.gain, 0, col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) x.values[i] = normalize(x.values[i], inverse_rms, gain.values[i], KeepF32{});
    x.store(args.out, row, col);
  }
}

}  // namespace

void Generic::unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) const {
  if (is_aligned(x) && x.cols() * element_bytes(x.dtype()) % sizeof(uint4) == 0)
    return unfold_pieces<uint4>(ctx, x, window, first, out);
  unfold_pieces<uint16_t>(ctx, x, window, first, out);
}

void Generic::group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm,
                              const Tensor& out) const {
  const bool takes_fours = x.cols() / norm.groups % 4 == 0 && is_aligned(x) && is_aligned(out);
  (takes_fours ? normalize_groups<4> : normalize_groups<1>)(ctx, x, frame_rows, norm, out);
}

void Generic::update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                              const Tensor& out) const {
  const bool takes_fours = stream.cols() % 4 == 0 && is_aligned(stream) && is_aligned(update.y) &&
                           is_aligned(update.scales) && is_aligned(gain) && is_aligned(out);
  const int64_t threads = std::min<int64_t>(kThreads, round_up(ceil_div(stream.cols(), 4), kWarpSize));
  launch(ctx, takes_fours ? update_rows<4> : update_rows<1>,
         {.blocks_x = stream.rows(), .threads = static_cast<int>(threads)},
         UpdateArgs{stream, update.y, update.scales, gain, out, static_cast<int>(stream.cols()), eps});
}

void Generic::convert(Context& ctx, const Tensor& x, const Tensor& out) const { InBlocks::run(ctx, Convert(x, out)); }

void Generic::snake(Context& ctx, const Tensor& x, const Snake& snake, const Tensor& filter, int64_t length,
                    const Tensor& out) const {
  InBlocks::run(ctx, ApplySnake(x, snake, filter, length, out));
}

void Generic::halve_rate(Context& ctx, const Tensor& x, const Tensor& filter, int64_t length, const Tensor& out) const {
  InBlocks::run(ctx, HalveRate(x, filter, length, out));
}

void Generic::stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame,
                     const Tensor& out) const {
  InBlocks::run(ctx, Stitch(tiles, grid, first_frame, out));
}

void Generic::finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                            const Tensor& out, const Tensor& faults) const {
  InBlocks::run(ctx, FinishFrames(frames, fading, scale, out, faults));
}

}  // namespace halfbyte::kernels
