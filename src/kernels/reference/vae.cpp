// Plain loops, with rows shared among the threads. The products take nearly all of a VAE's time on a CPU, so these
// serve every tier.
#include <algorithm>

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

class HostVae final : public FormulaKernels<OnThreads> {
 public:
  void unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) const override {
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

  void group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm,
                       const Tensor& out) const override {
    const int64_t cols = x.cols() / norm.groups;
    const Tensor statistics = ctx.empty({x.rows() / frame_rows * norm.groups, 2}, DType::f32);
    ctx.threads().run(statistics.rows(), [&](int64_t index, int /*worker*/) {
      const int64_t row = index / norm.groups * frame_rows, col = index % norm.groups * cols;
      measure_group(x.slice_rows(row, row + frame_rows).slice_cols(col, col + cols), norm.eps,
                    statistics.row<float>(index));
    });
    OnThreads::run(ctx, NormalizeGroups(x, frame_rows, norm, statistics, out));
  }

  void update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                       const Tensor& out) const override {
    const int64_t cols = stream.cols();
    for_each_row(ctx, stream.rows(), cols, [&](int64_t row) {
      const Elements y(update.y), normed(out);
      auto* x = stream.row<float>(row);
      for (int64_t col = 0; update.y && col < cols; ++col)
        x[col] += update.scales.data<float>()[col] * y.load(row, col);
      if (!gain) return;
      const float inverse = reference::inverse_rms(x, cols, eps);
      for (int64_t col = 0; col < cols; ++col)
        normed.store(row, col, normalize(x[col], inverse, gain.data<float>()[col], KeepF32{}));
    });
  }
};

}  // namespace

const VaeKernels& VaeKernels::on_cpu(Tier /*tier*/) {
  static const HostVae kKernels;
  return kKernels;
}

}  // namespace halfbyte::kernels
