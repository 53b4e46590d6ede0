#include "jobs/convert/calibration/moments.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/backward.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

/// Tensor cores want the length of a sum, and the start of a band, to be a multiple of this.
constexpr int64_t kAlignment = 32;
/// So many bands do 56% of the work of the whole symmetric matrix.
constexpr int64_t kBands = 8;
/// Bounds the scratch memory, and keeps f32 sums short.
constexpr int64_t kMostRows = 4096;

Tensor zeros(Context& ctx, int64_t rows, int64_t cols) {
  Tensor matrix = ctx.empty({rows, cols}, DType::f32);
  ctx.fill_zero(matrix);
  return matrix;
}

}  // namespace

Moments::Moments(Context& ctx, int64_t inputs, int64_t targets)
    : ctx_(ctx), lower_(zeros(ctx, inputs, inputs)), cross_(targets > 0 ? zeros(ctx, targets, inputs) : Tensor()) {}

void Moments::add(const Tensor& x, const std::vector<float>& weights, const Tensor& targets) {
  std::vector<int32_t> rows(x.rows());
  std::iota(rows.begin(), rows.end(), 0);
  accumulate(x, std::move(rows), weights, targets);
}

void Moments::add_rows(const Tensor& x, const std::vector<int32_t>& rows) { accumulate(x, rows, {}, {}); }

void Moments::add_prior(const Moments& other, double rows) {
  ops::add_scaled(ctx_, lower_, other.lower_, static_cast<float>(rows / other.rows_));
  rows_ += rows;
}

Tensor Moments::gram() const { return ops::gather(ctx_, {.x = lower_, .is_symmetric = true}); }

void Moments::accumulate(const Tensor& x, std::vector<int32_t> rows, std::vector<float> weights,
                         const Tensor& targets) {
  weights.resize(rows.size(), 1);
  for (float& weight : weights) {
    rows_ += std::min(weight, 1.0F);
    weight = std::sqrt(weight);
  }
  const int64_t padded = round_up(std::ssize(rows), kAlignment);
  if (padded == 0) return;
  rows.resize(padded, -1);
  weights.resize(padded);
  const Tensor indices = ctx_.upload(Tensor::from(rows));
  const Tensor roots = ctx_.upload(Tensor::from(weights));
  const int64_t inputs = lower_.rows();
  const int64_t band = round_up(ceil_div(inputs, kBands), kAlignment);
  for (int64_t first = 0; first < padded; first += kMostRows) {
    const int64_t last = std::min(first + kMostRows, padded);
    const auto by_channel = [&](const Tensor& all) {
      const Gather weighted{all, indices.slice_rows(first, last), {}, roots.slice_rows(first, last)};
      return ops::transposed(ctx_, ops::gather(ctx_, weighted, ctx_.empty({last - first, all.cols()}, x.dtype())))
          .codes;
    };
    const Tensor channels = by_channel(x);
    for (int64_t begin = 0; begin < inputs; begin += band) {
      const int64_t end = std::min(begin + band, inputs);
      ops::add_scaled(ctx_, lower_.slice_rows(begin, end).slice_cols(0, end),
                      ops::multiply(ctx_, channels.slice_rows(begin, end), channels.slice_rows(0, end)));
    }
    if (targets) ops::add_scaled(ctx_, cross_, ops::multiply(ctx_, by_channel(targets), channels));
  }
}

}  // namespace halfbyte::jobs
