// Plain loops, with rows shared among the threads. The GEMMs take nearly all of a VAE's time on a CPU, so these
// serve every tier.
#include <algorithm>

#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"
#include "kernels/vae_formulas.h"

namespace halfbyte::kernels {
namespace {

using namespace vae;

template <class Task>
void for_each_row(Context& ctx, int64_t rows, int64_t cols, const Task& task) {
  constexpr int64_t kElementsPerTask = int64_t{1} << 14;
  const int64_t band = ceil_div(kElementsPerTask, cols);
  ctx.threads().run(ceil_div(rows, band), [&](int64_t index, int /*worker*/) {
    for (int64_t row = index * band; row < std::min(rows, (index + 1) * band); ++row) task(row);
  });
}

struct OnThreads {
  template <class Formula>
  static void run(Context& ctx, const Formula& shared) {
    for_each_row(ctx, shared.rows, shared.cols, [&](int64_t row) {
      const Formula formula = shared;  // so that the compiler knows that no store changes it
      for (int col = 0; col < formula.cols; ++col) formula(row, col);
    });
  }
};

/// Writes the mean and the inverse deviation of all of `group`.
void measure_group(const Tensor& group, float eps, float* statistics) {
  const Elements x(group);
  const auto mean_of = [&](const auto& function) {
    double sum = 0;
    for (int64_t row = 0, rows = group.rows(); row < rows; ++row) {
      for (int64_t col = 0; col < group.cols(); ++col) sum += function(x.load(row, col));
    }
    return sum / static_cast<double>(group.size());
  };
  const double mean = mean_of([](double value) { return value; });
  const double variance = mean_of([&](double value) { return (value - mean) * (value - mean); });
  statistics[0] = static_cast<float>(mean);
  statistics[1] = static_cast<float>(1 / std::sqrt(variance + eps));
}

}  // namespace

void Reference::unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) const {
  const Taps taps(window);
  const auto bytes = static_cast<size_t>(x.cols() * element_bytes(x.dtype()));
  for_each_row(ctx, out.rows(), out.cols(), [&](int64_t row) {
    auto* target = out.row<std::byte>(row);
    for (int tap = 0; tap < window.taps(); ++tap, target += bytes) {
      const int64_t source = taps.source(static_cast<int>(first + row), tap);
      source < 0 ? std::memset(target, 0, bytes) : std::memcpy(target, x.row(source), bytes);
    }
  });
}

void Reference::convolve_f16(Context& ctx, const Convolution& work) const {
  const auto& [x, w, window, epilogue, out] = work;
  const Tensor unfolded = ctx.empty({out.rows(), w.cols}, DType::f16);
  const Tensor y = ctx.empty({out.rows(), w.rows}, DType::f16);
  unfold(ctx, x, window, 0, unfolded);
  linear(ctx, {{Recipe::wide, DType::f16, out.rows(), w.cols, unfolded}, w, {epilogue.bias}, y});
  const Elements values(y), base(epilogue.residual.base), results(out);
  for_each_row(ctx, out.rows(), out.cols(), [&](int64_t row) {
    for (int64_t col = 0; col < out.cols(); ++col) {
      float value = values.load(row, col);
      if (epilogue.swiglu) value = swiglu(value, values.load(row, out.cols() + col), reference::RoundTo{DType::f16});
      results.store(row, col, epilogue.residual.base ? base.load(row, col) + value : value);
    }
  });
}

void Reference::group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm,
                                const Tensor& out) const {
  const int64_t cols = x.cols() / norm.groups;
  const Tensor statistics = ctx.empty({x.rows() / frame_rows * norm.groups, 2}, DType::f32);
  ctx.threads().run(statistics.rows(), [&](int64_t index, int /*worker*/) {
    const int64_t row = index / norm.groups * frame_rows, col = index % norm.groups * cols;
    measure_group(x.slice_rows(row, row + frame_rows).slice_cols(col, col + cols), norm.eps,
                  statistics.row<float>(index));
  });
  OnThreads::run(ctx, NormalizeGroups(x, frame_rows, norm, statistics, out));
}

void Reference::update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                                const Tensor& out) const {
  const int64_t cols = stream.cols();
  for_each_row(ctx, stream.rows(), cols, [&](int64_t row) {
    const Elements y(update.y), normed(out);
    auto* x = stream.row<float>(row);
    for (int64_t col = 0; update.y && col < cols; ++col) x[col] += update.scales.data<float>()[col] * y.load(row, col);
    if (!gain) return;
    const float inverse = reference::inverse_rms(x, cols, eps);
    for (int64_t col = 0; col < cols; ++col)
      normed.store(row, col, normalize(x[col], inverse, gain.data<float>()[col], KeepF32{}));
  });
}

void Reference::convert(Context& ctx, const Tensor& x, const Tensor& out) const {
  OnThreads::run(ctx, Convert(x, out));
}

void Reference::snake(Context& ctx, const Tensor& x, const Snake& snake, const Tensor& filter, int64_t length,
                      const Tensor& out) const {
  OnThreads::run(ctx, ApplySnake(x, snake, filter, length, out));
}

void Reference::halve_rate(Context& ctx, const Tensor& x, const Tensor& filter, int64_t length,
                           const Tensor& out) const {
  OnThreads::run(ctx, HalveRate(x, filter, length, out));
}

void Reference::stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame,
                       const Tensor& out) const {
  OnThreads::run(ctx, Stitch(tiles, grid, first_frame, out));
}

void Reference::finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                              const Tensor& out, const Tensor& faults) const {
  OnThreads::run(ctx, FinishFrames(frames, fading, scale, out, faults));
}

}  // namespace halfbyte::kernels
