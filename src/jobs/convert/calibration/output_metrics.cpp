#include "jobs/convert/calibration/output_metrics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "jobs/convert/calibration/cholesky.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

/// Of the mean, for outputs that nothing seems to read.
constexpr float kLeastDiagonal = 1e-3F;
constexpr int64_t kMostTokenPairs = 8192;
constexpr int64_t kHeadRows = 256;

/// For each head of a layer, the second moments of its outputs times `gains`.
std::vector<Tensor> head_moments(Context& ctx, const Tensor& weights, int64_t pitch, const Tensor& gains,
                                 const Tensor& gram) {
  std::vector<Tensor> moments;
  for (int64_t first = 0; first < weights.rows(); first += pitch) {
    const Tensor head = ops::gather(ctx, {.x = weights.slice_rows(first, first + gains.size()), .row_scales = gains});
    moments.push_back(ops::multiply(ctx, ops::multiply(ctx, head, gram), head));
  }
  return moments;
}

/// A matrix with one of `blocks` every `pitch` rows of its diagonal, and ones between them.
Tensor block_diagonal(Context& ctx, const std::vector<Tensor>& blocks, int64_t pitch) {
  const int64_t size = std::ssize(blocks) * pitch;
  Tensor matrix = ctx.empty({size, size}, DType::f32);
  ctx.fill_zero(matrix);
  add_to_diagonal(ctx, matrix, std::vector<float>(size, 1));
  for (int64_t first = 0; const Tensor& block : blocks) {
    const int64_t end = first + block.rows();
    ctx.copy(tempered(ctx, block), matrix.slice_rows(first, end).slice_cols(first, end));
    first += pitch;
  }
  return matrix;
}

}  // namespace

Tensor tempered(Context& ctx, const Tensor& metric, float trust) {
  std::vector<float> diagonal = read_diagonal(ctx, metric);
  const double mean = std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / static_cast<double>(diagonal.size());
  const auto scale = static_cast<float>(1 / mean);
  const bool is_usable = std::isnormal(scale);
  Tensor result = ops::gather(ctx, {.x = metric, .scale = trust * scale});
  if (!is_usable) ctx.fill_zero(result);
  for (float& value : diagonal) value = is_usable ? (1 - trust) * scale * value + kLeastDiagonal : 1;
  add_to_diagonal(ctx, result, diagonal);
  return result;
}

ScoreMetrics score_metrics(Context& ctx, const models::ScoreLayers& layers, const Tensor& queries, const Tensor& keys,
                           const Tensor& gram) {
  const Tensor gains = ctx.upload(Tensor::from(layers.gains));
  const std::vector<Tensor> of_queries = head_moments(ctx, queries, layers.query_pitch, gains, gram);
  const std::vector<Tensor> of_keys = head_moments(ctx, keys, layers.head_dim, gains, gram);
  const size_t sharing = of_queries.size() / of_keys.size();
  std::vector<Tensor> for_queries;
  std::vector<Tensor> for_keys;
  for (size_t head = 0; head < of_queries.size(); ++head) {
    for_queries.push_back(of_keys[head / sharing]);
    head % sharing == 0 ? for_keys.push_back(of_queries[head])
                        : ops::add_scaled(ctx, for_keys.back(), of_queries[head]);
  }
  return {block_diagonal(ctx, for_queries, layers.query_pitch), block_diagonal(ctx, for_keys, layers.head_dim)};
}

Tensor head_metric(Context& ctx, const models::LanguageModel& model, std::span<const int32_t> text) {
  const int64_t pairs = std::min(std::ssize(text) / 2, kMostTokenPairs);
  const auto tokens = [&](int64_t first) {
    std::vector<int32_t> ids(pairs);
    for (int64_t i = 0; i < pairs; ++i) ids[i] = text[first + i * (std::ssize(text) / 2) / pairs];
    return ctx.upload(Tensor::from(ids));
  };
  const Tensor some = tokens(0);
  const Tensor others = tokens(std::ssize(text) / 2);
  // The logits of a unit vector are a column of the head, with the norm's gain.
  const int64_t hidden = model.hidden_size();
  const Tensor gaps = ctx.empty({hidden, pairs}, DType::f32);
  for (int64_t begin = 0; begin < hidden; begin += kHeadRows) {
    const int64_t rows = std::min(kHeadRows, hidden - begin);
    const Tensor units = Tensor::zeros({rows, hidden}, DType::f32);
    for (int64_t row = 0; row < rows; ++row) units.row<float>(row)[begin + row] = 1;
    const Tensor logits = ctx.empty({rows, model.vocabulary()}, DType::f32);
    model.logits(ctx, ctx.upload(units.to(ctx.dtype())), logits, {});
    ops::gather(ctx, {.x = logits, .cols = some, .scale = -1, .base = ops::gather(ctx, {.x = logits, .cols = others})},
                gaps.slice_rows(begin, begin + rows));
  }
  return tempered(ctx, ops::multiply(ctx, gaps, gaps));
}

}  // namespace halfbyte::jobs
