#include "jobs/sample/audit.h"

#include <algorithm>
#include <cmath>

#include "jobs/measure.h"
#include "nn/linear.h"
#include "ops/attention.h"
#include "ops/prepare.h"

namespace halfbyte::jobs {
namespace {

using models::h3::Role;

constexpr int64_t kRunsPerModality = 4;
constexpr int64_t kRowsPerRun = 8;
/// An input's error reaches all outputs alike, so the guard looks at the first ones.
constexpr int64_t kGuardedOutputs = 1024;
/// Exact attention needs transformed copies of q and k; this bounds them.
constexpr int64_t kHeadsAtOnce = 8;

/// E4M3 costs a product about 3.5% whatever its outliers.
constexpr double kGuardBound = 0.04;
/// About twice what each costs on ordinary data.
constexpr double kProductBound = 0.06;
constexpr double kInt8AttentionBound = 0.05;
constexpr double kFp8AttentionBound = 0.08;

bool is_eight_bit(Recipe recipe) {
  return recipe == Recipe::int8_block || recipe == Recipe::int8_hadamard || recipe == Recipe::e4m3_token;
}

/// Infinite for NaN.
template <class Errors>
double worst(const Errors& errors) {
  double largest = 0;
  for (const double error : errors) largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  return largest;
}

/// The seconds that `work` takes on the device, apart from what was queued before it.
template <class Work>
double timed(Context& ctx, const Work& work) {
  ctx.synchronize();
  const Stopwatch watch;
  work();
  ctx.synchronize();
  return watch.seconds();
}

}  // namespace

Audit::Audit(const std::vector<models::h3::Segment>& segments, bool guards, bool audits)
    : guards_(guards), audits_(audits) {
  for (const auto& [role, begin, end, condition] : segments) {
    if (role != Role::text && role != Role::audio && role != Role::video) continue;
    const size_t modality = role == Role::text ? 0 : role == Role::audio ? 1 : 2;
    for (int64_t run = 0; run < kRunsPerModality; ++run) {
      // Each run ends its share of the rows, so the last rows of all are among them.
      const int64_t stop = begin + (end - begin) * (run + 1) / kRunsPerModality;
      const int64_t rows = std::min(kRowsPerRun, stop - begin - (end - begin) * run / kRunsPerModality);
      if (rows > 0) runs_.push_back({stop - rows, rows, modality});
      sampled_rows_ += rows;
    }
  }
}

Json Audit::report() const {
  return Json::Object{{"first_out_of_bounds", first_out_of_bounds_}, {"stages", stages_}, {"seconds", seconds_}};
}

std::optional<Recipe> Audit::before_layer(Context& ctx, const std::string& stage, const nn::Linear& layer,
                                          const RowSource& x) {
  const std::vector<Recipe> recipes = layer.recipes();
  const auto recipe = std::find_if(recipes.begin(), recipes.end(), is_eight_bit);
  const bool is_guarded = guards_ && recipe != recipes.end() && *recipe == Recipe::int8_hadamard;
  if (is_first_step_ && recipe != recipes.end() && (is_guarded || audits_)) {
    seconds_ += timed(ctx, [&] {
      RowSource source = x;
      source.x = sample(ctx, x.x);
      if (x.modulation.scale) source.modulation.table_rows = sample(ctx, x.modulation.table_rows);
      const RowSource rows = RowSource::plain(ops::materialize(ctx, source));
      const Tensor exact = layer.with_recipe(Recipe::wide)(ctx, rows);
      if (is_guarded) guard(ctx, stage, layer, rows, exact);
      if (audits_)
        expected_ = {stage, exact, name_of(recipes_.contains(stage) ? recipes_.at(stage) : *recipe), kProductBound};
    });
  }
  const auto chosen = recipes_.find(stage);
  return chosen == recipes_.end() ? std::nullopt : std::optional(chosen->second);
}

void Audit::guard(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x,
                  const Tensor& exact) {
  const int64_t outputs = std::min(kGuardedOutputs, layer.outputs());
  const auto errors_of = [&](const nn::Linear& tried) {
    return errors(ctx, tried(ctx, x).slice_cols(0, outputs), exact.slice_cols(0, outputs));
  };
  const Errors in_int8 = errors_of(layer);
  if (worst(in_int8) <= kGuardBound || worst(in_int8) <= worst(errors_of(layer.with_recipe(Recipe::e4m3_token))))
    return;
  recipes_[stage] = Recipe::e4m3_token;
  guarded_.emplace_back(
      Json::Object{{"name", stage}, {"errors", to_json(in_int8)}, {"recipe", name_of(Recipe::e4m3_token)}});
}

void Audit::before_attention(Context& ctx, const std::string& stage, const Heads& heads, const HeadTransform& transform,
                             AttentionMode mode) {
  if (!is_first_step_ || !audits_ || mode == AttentionMode::exact) return;
  seconds_ += timed(ctx, [&] {
    const Tensor exact = ctx.empty({sampled_rows_, heads.q.cols()}, heads.q.dtype());
    for (int64_t begin = 0; begin < heads.q.cols(); begin += kHeadsAtOnce * heads.head_dim) {
      const auto part = [&](const Tensor& all) {
        return all.slice_cols(begin, std::min(all.cols(), begin + kHeadsAtOnce * heads.head_dim));
      };
      Heads some{ctx.upload(part(heads.q)), ctx.upload(part(heads.k)), part(heads.v), heads.head_dim};
      ops::transform_heads(ctx, some, transform);
      some.q = sample(ctx, some.q);
      ctx.copy(ops::attention(ctx, some), part(exact));
    }
    expected_ = {stage, exact, name_of(mode), mode == AttentionMode::int8 ? kInt8AttentionBound : kFp8AttentionBound};
  });
}

Tensor Audit::observe(Context& ctx, const std::string& stage, const Tensor& value) {
  seconds_ += timed(ctx, [&] {
    const Errors found = errors(ctx, sample(ctx, value), expected_.rows);
    stages_.emplace_back(Json::Object{
        {"name", stage}, {"mode", expected_.mode}, {"bound", expected_.bound}, {"errors", to_json(found)}});
    if (worst(found) > expected_.bound && first_out_of_bounds_.is_null()) first_out_of_bounds_ = stage;
    expected_ = {};
  });
  return value;
}

Tensor Audit::sample(Context& ctx, const Tensor& all) const {
  Shape shape = all.shape();
  shape[0] = sampled_rows_;
  Tensor rows = ctx.empty(shape, all.dtype());
  int64_t next = 0;
  for (const Run& run : runs_) {
    ctx.copy(all.slice_rows(run.begin, run.begin + run.rows), rows.slice_rows(next, next + run.rows));
    next += run.rows;
  }
  return rows;
}

Audit::Errors Audit::errors(Context& ctx, const Tensor& actual, const Tensor& exact) const {
  const std::vector<float> found = ctx.download(actual).floats();
  const std::vector<float> wanted = ctx.download(exact).floats();
  Errors distances{};
  Errors sizes{};
  size_t i = 0;
  for (const Run& run : runs_) {
    double distance = 0;
    double size = 0;
    for (const size_t end = i + run.rows * exact.cols(); i < end; ++i) {
      distance += (double{found[i]} - wanted[i]) * (double{found[i]} - wanted[i]);
      size += double{wanted[i]} * wanted[i];
    }
    distances[run.modality] += distance;
    sizes[run.modality] += size;
  }
  for (size_t m = 0; m < sizes.size(); ++m) distances[m] = std::sqrt(distances[m] / (sizes[m] == 0 ? 1 : sizes[m]));
  return distances;
}

Json Audit::to_json(const Errors& errors) {
  Json json;
  for (size_t m = 0; m < errors.size(); ++m) json.set(kModalities[m], errors[m]);
  return json;
}

}  // namespace halfbyte::jobs
