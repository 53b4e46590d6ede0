#include "jobs/h3/sample/row_errors.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/prepare.h"

namespace halfbyte::jobs {
namespace {

/// Sums of squares that give a relative error.
struct Distance {
  double squared = 0;
  double size = 0;

  void add(const float* found, const float* exact, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      squared += (double{found[i]} - exact[i]) * (double{found[i]} - exact[i]);
      size += double{exact[i]} * exact[i];
    }
  }

  /// NaN stays.
  void raise(double& worst) const {
    const double error = std::sqrt(squared / (size == 0 ? 1 : size));
    if (error > worst || std::isnan(error)) worst = error;
  }
};

}  // namespace

double worst(const ModalityErrors& errors) {
  double largest = 0;
  for (const double error : errors) largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  return largest;
}

Tensor gather(Context& ctx, const std::vector<RowRun>& runs, const Tensor& all) {
  Shape shape = all.shape();
  shape[0] = 0;
  for (const RowRun& run : runs) shape[0] += run.rows;
  Tensor rows = ctx.empty(shape, all.dtype());
  int64_t next = 0;
  for (const RowRun& run : runs) {
    ctx.copy(all.slice_rows(run.begin, run.begin + run.rows), rows.slice_rows(next, next + run.rows));
    next += run.rows;
  }
  return rows;
}

RowSource gather(Context& ctx, const std::vector<RowRun>& runs, const RowSource& all) {
  RowSource some = all;
  some.x = gather(ctx, runs, all.x);
  if (all.modulation.scale) some.modulation.table_rows = gather(ctx, runs, all.modulation.table_rows);
  return RowSource::plain(ops::materialize(ctx, some));
}

Bands Bands::whole(Context& ctx, const Tensor& rows) { return {ctx.download(rows).floats(), 1, rows.cols()}; }

Bands Bands::sampled(Context& ctx, const Tensor& rows) {
  const int64_t width = std::min<int64_t>(rows.cols(), 128);
  const int64_t count = std::min<int64_t>(rows.cols() / width, 6);
  const Tensor bands = ctx.empty({rows.rows(), count * width}, rows.dtype());
  for (int64_t band = 0; band < count; ++band) {
    const int64_t first = rows.cols() * band / count;
    ctx.copy(rows.slice_cols(first, first + width), bands.slice_cols(band * width, (band + 1) * width));
  }
  return {ctx.download(bands).floats(), count, width};
}

ModalityErrors errors_of(const std::vector<RowRun>& runs, const Bands& found, const Bands& exact, Pool pool) {
  ModalityErrors errors{};
  for (int64_t band = 0; band < exact.count; ++band) {
    std::array<Distance, 3> distances{};
    int64_t first = band * exact.width;
    for (const RowRun& run : runs) {
      Distance& distance = distances[run.modality];
      for (int64_t row = 0; row < run.rows; ++row, first += exact.count * exact.width)
        distance.add(&found.values[first], &exact.values[first], exact.width);
      if (pool == Pool::run) std::exchange(distance, {}).raise(errors[run.modality]);
    }
    for (size_t modality = 0; modality < errors.size(); ++modality) distances[modality].raise(errors[modality]);
  }
  return errors;
}

}  // namespace halfbyte::jobs
