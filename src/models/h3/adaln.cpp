#include "models/h3/adaln.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/host_memory.h"
#include "core/transfer.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::models::h3 {
namespace {

constexpr float kLongestPeriod = 10000;
/// The tables of one timestep take 10 MB in the released model.
constexpr int64_t kMostTimestepsAhead = 8;

/// `table` spans t from 0 to 1 in equal steps; each result lies on the line between two of its rows.
Tensor interpolate(const Tensor& table, const std::vector<float>& timesteps) {
  Tensor rows = Tensor::empty({std::ssize(timesteps), table.cols()}, DType::f32);
  for (int64_t m = 0; m < rows.rows(); ++m) {
    const float place = std::clamp(timesteps[m], 0.0F, 1.0F) * static_cast<float>(table.rows() - 1);
    const int64_t below = std::min(static_cast<int64_t>(place), table.rows() - 2);
    const float share = place - static_cast<float>(below);
    const auto* low = table.row<float>(below);
    const auto* high = table.row<float>(below + 1);
    for (int64_t k = 0; k < table.cols(); ++k) rows.row<float>(m)[k] = low[k] + share * (high[k] - low[k]);
  }
  return rows;
}

/// [cos(t f) | sin(t f)].
Tensor sinusoid(const std::vector<float>& timesteps, int64_t width) {
  const int64_t half = width / 2;
  Tensor rows = Tensor::empty({std::ssize(timesteps), width}, DType::f32);
  for (int64_t m = 0; m < rows.rows(); ++m) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = timesteps[m] * std::pow(kLongestPeriod, -static_cast<float>(i) / static_cast<float>(half));
      rows.row<float>(m)[i] = std::cos(angle);
      rows.row<float>(m)[half + i] = std::sin(angle);
    }
  }
  return rows;
}

/// y += B A grid(t).
void add_grid_pair(Context& ctx, const GridPair& update, const std::vector<float>& timesteps, const Tensor& y) {
  nn::Lora lora = nn::join_loras({update.pair}, y.cols(), DType::f32);
  QuantMatrix up = QuantMatrix::dense(lora.up);
  for (QuantMatrix* matrix : {&lora.down, &up}) {
    for (Tensor* tensor : matrix->tensors()) *tensor = ctx.upload(*tensor);
  }
  const Tensor features = ctx.upload(interpolate(update.grid, timesteps));
  const Tensor narrow = ops::linear(ctx, ops::prepare(ctx, RowSource::plain(features)), lora.down);
  ops::linear(ctx, ops::prepare(ctx, RowSource::plain(narrow)), up, {.residual = {y}}, y);
}

Tensor project(const Model& model, const std::string& name, const TimeFeatures& time) {
  Context& ctx = model.context();
  Tensor y = model.layer(name)(ctx, RowSource::plain(time.features));
  for (const GridPair& update : model.updates(name).grid_pairs) add_grid_pair(ctx, update, time.timesteps, y);
  return y;
}

}  // namespace

Tensor time_embedding(const Model& model, const std::vector<float>& timesteps) {
  Context& ctx = model.context();
  const Reader& reader = model.reader();
  if (model.config().is_pruned()) return ctx.upload(interpolate(reader.time_table(), timesteps));
  require(reader.has(reader.module("time_embedder.proj_in")), reader.checkpoint().path(), " has neither ", kTimeTable,
          " nor a time embedder, so it cannot turn timesteps into AdaLN vectors");
  Tensor x = ctx.upload(sinusoid(timesteps, model.config().sinusoid_width));
  x = ops::silu(ctx, model.layer("time_embedder.proj_in")(ctx, RowSource::plain(x)));
  return model.layer("time_embedder.proj_out")(ctx, RowSource::plain(x));
}

TimeFeatures time_features(const Model& model, const std::vector<float>& timesteps) {
  Context& ctx = model.context();
  if (model.config().is_pruned()) return {timesteps, time_embedding(model, timesteps)};
  // Taken first, so that the layers leave no hole before it in the arena.
  const Tensor features = ctx.empty({std::ssize(timesteps), model.config().time_width}, DType::f32);
  Tensor x = ops::silu(ctx, time_embedding(model, timesteps));
  if (model.config().basis_inputs > 0) x = model.layer(kTimeBasis)(ctx, RowSource::plain(x));
  ctx.copy(x, features);
  return {timesteps, features};
}

Tensor block_adaln(const Model& model, int64_t index, const TimeFeatures& time) {
  Context& ctx = model.context();
  const Tensor vectors = ops::cast(ctx, project(model, cat(block_prefix(index), kAdaln), time), ctx.dtype());
  return vectors.reshape({kTags * vectors.rows(), vectors.cols() / kTags});
}

AdalnCache::AdalnCache(const Model& model, const std::vector<float>& timesteps, const Poll& poll)
    : timesteps_(timesteps) {
  Context& ctx = model.context();
  const TimeFeatures time = time_features(model, timesteps);
  const int64_t count = std::ssize(timesteps);
  const int64_t width = model.config().adaln_width();
  blocks_ = Tensor::empty({count, model.config().blocks, width}, ctx.dtype());
  const ReusedHostMemory reuse;
  const Tensor vectors = Tensor::empty({count, width}, ctx.dtype());
  for (int64_t index = 0; index < model.config().blocks; ++index) {
    download(ctx, block_adaln(model, index, time), vectors);
    const Tensor columns = blocks_.slice_cols(index * width, (index + 1) * width);
    ctx.threads().run(count, [&](int64_t row, int /*worker*/) {
      copy(vectors.slice_rows(row, row + 1), columns.slice_rows(row, row + 1));
    });
    if (poll) poll();
  }
  final_ = ctx.download(project(model, cat("final_layer.", kAdaln), time));
}

bool AdalnCache::has(const std::vector<float>& timesteps) const {
  return std::ranges::all_of(timesteps,
                             [&](float timestep) { return std::ranges::binary_search(timesteps_, timestep); });
}

AdalnCache::Step AdalnCache::tables(const Model& model, const std::vector<float>& timesteps) const {
  Context& ctx = model.context();
  const int64_t count = std::ssize(timesteps);
  const int64_t blocks = model.config().blocks;
  const int64_t width = model.config().adaln_width();
  const bool is_ahead = count <= kMostTimestepsAhead;
  Step step{is_ahead ? ctx.empty({blocks, kTags * count, width / kTags}, ctx.dtype()) : Tensor(),
            ctx.empty({count, 2 * model.config().hidden}, DType::f32)};
  if (!is_ahead || !has(timesteps)) {
    const TimeFeatures time = time_features(model, timesteps);
    if (!is_ahead) step.time = time;
    for (int64_t index = 0; is_ahead && index < blocks; ++index)
      ctx.copy(block_adaln(model, index, time), step.of_block(model, index));
    ctx.copy(project(model, cat("final_layer.", kAdaln), time), step.final);
    return step;
  }
  for (int64_t m = 0; m < count; ++m) {
    const int64_t row = std::lower_bound(timesteps_.begin(), timesteps_.end(), timesteps[m]) - timesteps_.begin();
    ctx.copy(blocks_.slice_rows(row, row + 1).reshape({blocks, width}),
             step.blocks.slice_cols(m * width, (m + 1) * width));
    ctx.copy(final_.slice_rows(row, row + 1), step.final.slice_rows(m, m + 1));
  }
  return step;
}

Tensor AdalnCache::Step::of_block(const Model& model, int64_t index) const {
  if (!blocks) return block_adaln(model, index, time);
  return blocks.slice_rows(index, index + 1).reshape({blocks.dim(1), blocks.dim(2)});
}

}  // namespace halfbyte::models::h3
