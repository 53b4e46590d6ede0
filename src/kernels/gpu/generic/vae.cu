// The VAEs' operations between their GEMMs. All are bound by memory.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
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

constexpr int kSlabRows = 32;

/// For each channel of a slab of a frame: the mean, and the sum of squared distances from it.
struct MeasureSlabs {
  int64_t rows, cols;
  Rows x;
  float2* moments;
  int frame_rows, frame_slabs;

  __device__ int rows_in(int slab) const { return min(kSlabRows, frame_rows - slab * kSlabRows); }

  __device__ void operator()(int64_t index, int col) const {
    const int slab = static_cast<int>(index) % frame_slabs, count = rows_in(slab);
    const int64_t first = int64_t{static_cast<int>(index) / frame_slabs} * frame_rows + slab * kSlabRows;
    float values[kSlabRows], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kSlabRows; ++i) values[i] = i < count ? x.load(first + i, col) : 0;
#pragma unroll
    for (const float value : values) sum += value;
    const float mean = sum / count;
#pragma unroll
    for (int i = 0; i < kSlabRows; ++i) squares += i < count ? (values[i] - mean) * (values[i] - mean) : 0;
    moments[index * cols + col] = make_float2(mean, squares);
  }
};

struct JoinArgs {
  MeasureSlabs slabs;
  float2* statistics;
  int groups;
  float eps;
};

// A block takes one group of one frame.
__global__ void __launch_bounds__(kThreads) join_slabs(const JoinArgs args) {
  await_earlier_kernels();
  const MeasureSlabs& slabs = args.slabs;
  const int cols = static_cast<int>(slabs.cols) / args.groups;
  const float2* moments = slabs.moments + int64_t{blockIdx.x / args.groups} * slabs.frame_slabs * slabs.cols +
                          blockIdx.x % args.groups * cols;
  const auto mean_of = [&](auto function) {
    float sum = 0;
    for (int i = threadIdx.x; i < slabs.frame_slabs * cols; i += kThreads)
      sum += function(moments[i / cols * slabs.cols + i % cols], static_cast<float>(slabs.rows_in(i / cols)));
    return reduce_block<Sum>(sum) / (static_cast<float>(slabs.frame_rows) * cols);
  };
  const float mean = mean_of([](float2 own, float count) { return count * own.x; });
  __syncthreads();
  const float variance =
      mean_of([&](float2 own, float count) { return own.y + count * (own.x - mean) * (own.x - mean); });
  if (threadIdx.x == 0) args.statistics[blockIdx.x] = make_float2(mean, 1 / sqrtf(variance + args.eps));
}

struct UpdateArgs {
  Rows stream, y, scales, gain, out;
  int cols;
  float eps;
};

/// One value, or four that are loaded together.
template <int kWidth>
struct Run {
  float values[kWidth];

  __device__ __forceinline__ Run(const Rows& x, int64_t row, int col) {
    if constexpr (kWidth == 1) {
      values[0] = x.load(row, col);
    } else if (x.is_bf16) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(x.at<uint16_t>(row, col));
      values[0] = low_bf16(pairs.x), values[1] = high_bf16(pairs.x);
      values[2] = low_bf16(pairs.y), values[3] = high_bf16(pairs.y);
    } else {
      const float4 four = *reinterpret_cast<const float4*>(x.at<float>(row, col));
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
  }

  __device__ __forceinline__ void store(const Rows& x, int64_t row, int col) const {
    if constexpr (kWidth == 1) {
      x.store(row, col, values[0]);
    } else if (x.is_bf16) {
      *reinterpret_cast<uint2*>(x.at<uint16_t>(row, col)) =
          make_uint2(pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]));
    } else {
      *reinterpret_cast<float4*>(x.at<float>(row, col)) = make_float4(values[0], values[1], values[2], values[3]);
    }
  }
};

// A block takes a row. The norm reads back what the same thread has just written, which is still in the cache.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) update_rows(const UpdateArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float squares = 0;
  for (int col = threadIdx.x * kWidth; col < args.cols; col += blockDim.x * kWidth) {
    Run<kWidth> x(args.stream, row, col);
    if (args.y) {
      const Run<kWidth> y(args.y, row, col), scales(args.scales, 0, col);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) x.values[i] = fmaf(scales.values[i], y.values[i], x.values[i]);
      x.store(args.stream, row, col);
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  }
  if (!args.gain) return;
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
  const int64_t frames = x.rows() / frame_rows, frame_slabs = ceil_div(frame_rows, kSlabRows);
  const Tensor moments = ctx.empty({frames * frame_slabs, x.cols(), 2}, DType::f32);
  const Tensor statistics = ctx.empty({frames * norm.groups, 2}, DType::f32);
  const MeasureSlabs slabs{
      moments.rows(), x.cols(), x, moments.data<float2>(), static_cast<int>(frame_rows), static_cast<int>(frame_slabs)};
  InBlocks::run(ctx, slabs);
  launch(ctx, join_slabs, {.blocks_x = statistics.rows(), .threads = kThreads},
         JoinArgs{slabs, statistics.data<float2>(), static_cast<int>(norm.groups), norm.eps});
  InBlocks::run(ctx, NormalizeGroups(x, frame_rows, norm, statistics, out));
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
