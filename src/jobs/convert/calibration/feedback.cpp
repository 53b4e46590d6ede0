#include "jobs/convert/calibration/feedback.h"

#include <algorithm>
#include <numeric>

#include "formats/quantize.h"
#include "io/stored_layer.h"
#include "ops/backward.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

/// Rows in one group cannot make up for each other, and groups run one after another.
constexpr int64_t kRowGroups = 16;
constexpr int64_t kFewestGroupRows = 16;
constexpr int64_t kMostGroupRows = 256;

std::vector<int32_t> counting(int64_t count) {
  std::vector<int32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

/// Runs of `block` indices by their rising sums, and within each by their own sizes.
std::vector<int32_t> rising_order(const std::vector<float>& sizes, int64_t block) {
  std::vector<double> sums(sizes.size() / block);
  for (size_t index = 0; index < sizes.size(); ++index) sums[index / block] += sizes[index];
  std::vector<int32_t> order = counting(std::ssize(sizes));
  std::ranges::sort(order, {}, [&](int32_t i) { return std::tuple(sums[i / block], i / block, sizes[i], i); });
  return order;
}

/// Rounds `group`, which is a `Panel` but for its width and the parts of L.
void round_group(Context& ctx, const Panel& group, const Cholesky& inputs) {
  const int64_t cols = inputs.size();
  for (int64_t begin = (cols - 1) / inputs.tile() * inputs.tile(); begin >= 0; begin -= inputs.tile()) {
    const int64_t end = std::min(begin + inputs.tile(), cols);
    Panel panel = group;
    panel.weights = group.weights.slice_cols(begin, end);
    panel.errors = group.errors.slice_cols(begin, end);
    panel.col_places = group.col_places.slice_rows(begin, end);
    panel.factor = inputs.lower(begin, end, begin, end);
    if (end < cols)
      panel.carried = ops::multiply(ctx, group.errors.slice_cols(end, cols), inputs.upper(end, cols, begin, end));
    ops::round_panel(ctx, panel);
  }
}

void round_groups(Context& ctx, const Panel& whole, const Cholesky& inputs, const Cholesky& outputs) {
  const int64_t rows = outputs.size();
  const Tensor errors_by_col = ctx.empty({inputs.size(), rows}, DType::f32);
  for (int64_t begin = (rows - 1) / outputs.tile() * outputs.tile(); begin >= 0; begin -= outputs.tile()) {
    const int64_t end = std::min(begin + outputs.tile(), rows);
    Panel group = whole;
    group.weights = whole.weights.slice_rows(begin, end);
    group.errors = whole.errors.slice_rows(begin, end);
    group.row_places = whole.row_places.slice_rows(begin, end);
    Tensor shift;
    if (end < rows) {
      const Tensor blend = ops::multiply(ctx, outputs.upper_inverse(begin), outputs.lower(end, rows, begin, end));
      shift = ops::multiply(ctx, blend, errors_by_col.slice_cols(end, rows));
      ops::add_scaled(ctx, group.weights, shift);
    }
    round_group(ctx, group, inputs);
    if (shift) ops::add_scaled(ctx, group.errors, shift, -1);
    ctx.copy(ops::transposed(ctx, group.errors).codes, errors_by_col.slice_cols(begin, end));
  }
}

}  // namespace

Cholesky factor_inputs(Context& ctx, const Tensor& metric, Format format) {
  return {ctx, metric, rising_order(read_diagonal(ctx, metric), io::block_cols_of(format)), Panel::kMostCols};
}

Cholesky factor_outputs(Context& ctx, const Tensor& metric) {
  const int64_t group = std::min(round_up(ceil_div(metric.rows(), kRowGroups), kFewestGroupRows), kMostGroupRows);
  return {ctx, metric, rising_order(read_diagonal(ctx, metric), 1), group};
}

Fp4Rows round_with_feedback(Context& ctx, const Tensor& weights, Format format, float global_scale,
                            const Cholesky& inputs, const Cholesky* outputs) {
  Fp4Rows result = empty_fp4_rows(format, weights.rows(), weights.cols(), global_scale);
  const Tensor rows = outputs != nullptr ? outputs->order() : ctx.upload(Tensor::from(counting(weights.rows())));
  const Panel whole{
      .format = format,
      .weights = ops::gather(ctx, {.x = weights, .rows = rows, .cols = inputs.order(), .scale = 1 / global_scale}),
      .carried = {},
      .factor = {},
      .errors = ctx.empty(weights.shape(), DType::f32),
      .row_places = rows,
      .col_places = inputs.order(),
      .codes = ctx.empty(result.codes.shape(), DType::u8),
      .block_scales = ctx.empty(result.block_scales.shape(), result.block_scales.dtype())};
  outputs != nullptr ? round_groups(ctx, whole, inputs, *outputs) : round_group(ctx, whole, inputs);
  ctx.copy(whole.codes, result.codes);
  ctx.copy(whole.block_scales, result.block_scales);
  ctx.synchronize();
  return result;
}

}  // namespace halfbyte::jobs
