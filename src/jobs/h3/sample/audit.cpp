#include "jobs/h3/sample/audit.h"

#include <algorithm>

#include "core/error.h"
#include "core/transfer.h"
#include "models/h3/sparsity.h"
#include "nn/fusion.h"
#include "nn/linear.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "runtime/measure.h"

namespace halfbyte::jobs {
namespace {

using models::h3::Role;

constexpr int64_t kRunsPerModality = 4;
constexpr int64_t kRowsPerRun = 8;
/// Exact attention needs transformed copies of q and k; this bounds them.
constexpr int64_t kHeadsAtOnce = 4;

/// E4M3 costs a GEMM about 3.5% whatever its outliers.
constexpr double kGuardBound = 0.04;
/// About twice what each costs on ordinary data.
constexpr double kGemmBound = 0.06;
constexpr double kInt8AttentionBound = 0.05;
constexpr double kFp8AttentionBound = 0.08;
constexpr double kBf16AttentionBound = 0.02;

bool is_eight_bit(Recipe recipe) {
  return recipe == Recipe::int8_block || recipe == Recipe::int8_hadamard || recipe == Recipe::e4m3_token;
}

size_t modality_of(Role role) {
  if (role == Role::text) return 0;
  return role == Role::audio || role == Role::audio_condition ? 1 : 2;
}

double bound_of(AttentionMode mode) {
  if (mode == AttentionMode::exact) return kBf16AttentionBound;
  return mode == AttentionMode::int8 ? kInt8AttentionBound : kFp8AttentionBound;
}

Json json_of(const ModalityErrors& errors) {
  return Json::Object{{"text", errors[0]}, {"audio", errors[1]}, {"video", errors[2]}};
}

/// A trial's blocks are not counted.
nn::HeadRange tried_heads(const Heads& all, AttentionOptions options, int64_t first, int64_t count) {
  options.sparsity.pair_count = {};
  return {all, options, first, count};
}

/// In `dtype`, with q and k free to be overwritten.
Heads copy_of(Context& ctx, const Heads& heads, DType dtype) {
  if (dtype == heads.q.dtype()) return {ctx.upload(heads.q), ctx.upload(heads.k), heads.v, heads.head_dim};
  return {ops::cast(ctx, heads.q, dtype), ops::cast(ctx, heads.k, dtype), ops::cast(ctx, heads.v, dtype),
          heads.head_dim};
}

/// The block of each of `rows` rows.
std::vector<int64_t> blocks_of_rows(Context& ctx, const BlockSparsity& sparsity, int64_t rows) {
  std::vector<int64_t> blocks(rows);
  const Tensor map = sparsity.row_map ? ctx.download(sparsity.row_map) : Tensor();
  for (int64_t slot = 0; slot < (map ? map.size() : rows); ++slot) {
    if (const int64_t row = map ? map.data<int32_t>()[slot] : slot; row >= 0) blocks[row] = slot / kSparseBlock;
  }
  return blocks;
}

}  // namespace

Json GuardedStage::to_json() const {
  return Json::Object{{"name", name}, {"was", was}, {"errors", json_of(errors)}, {"recipe", recipe}};
}

const AuditReport::Stage* AuditReport::first_out_of_bounds() const {
  const auto found = std::ranges::find_if(stages, [](const Stage& stage) { return worst(stage.errors) > stage.bound; });
  return found == stages.end() ? nullptr : &*found;
}

Json AuditReport::to_json() const {
  Json::Array all;
  for (const Stage& stage : stages) {
    Json& entry = all.emplace_back(Json::Object{
        {"name", stage.name}, {"mode", stage.mode}, {"bound", stage.bound}, {"errors", json_of(stage.errors)}});
    if (stage.from_dense) entry.set("from_dense", json_of(*stage.from_dense));
  }
  const Stage* first = first_out_of_bounds();
  return Json::Object{
      {"first_out_of_bounds", first != nullptr ? Json(first->name) : Json()}, {"stages", all}, {"seconds", seconds}};
}

Audit::Audit(const std::vector<models::h3::Segment>& segments, bool guards_layers, bool audits)
    : segments_(segments), guards_layers_(guards_layers), audits_(audits) {
  look_at(0, segments.back().end);
}

void Audit::look_at(int64_t first, int64_t last) {
  const bool is_part = last - first < segments_.back().end;
  first_row_ = first;
  runs_.clear();
  sampled_rows_ = 0;
  for (const auto& [role, whole_begin, whole_end] : segments_) {
    // A part may hold nothing but conditions.
    if (!is_part && role != Role::text && role != Role::audio && role != Role::video) continue;
    const int64_t begin = std::clamp(whole_begin, first, last) - first,
                  end = std::clamp(whole_end, first, last) - first;
    for (int64_t run = 0; run < kRunsPerModality; ++run) {
      // Each run ends its share of the rows, so the last rows of all are among them.
      const int64_t stop = begin + (end - begin) * (run + 1) / kRunsPerModality;
      const int64_t rows = std::min(kRowsPerRun, stop - begin - (end - begin) * run / kRunsPerModality);
      if (rows > 0) runs_.push_back({stop - rows, rows, modality_of(role)});
      sampled_rows_ += rows;
    }
  }
}

void Audit::timed(Context& ctx, const std::function<void()>& work) {
  if (!audits_) return work();
  ctx.synchronize();
  const runtime::Stopwatch watch;
  work();
  ctx.synchronize();
  report_.seconds += watch.seconds();
}

std::optional<Recipe> Audit::before_layer(Context& ctx, const std::string& stage, const nn::Linear& layer,
                                          const RowSource& x) {
  const std::vector<Recipe> recipes = layer.recipes();
  const auto recipe = std::find_if(recipes.begin(), recipes.end(), is_eight_bit);
  const bool is_guarded = guards_layers_ && std::ranges::count(recipes, Recipe::int8_hadamard) > 0;
  if (recipe != recipes.end() && (is_guarded || audits_) && seen_.emplace(stage, false).second) {
    timed(ctx, [&] {
      const RowSource rows = gather(ctx, runs_, x);
      const Tensor exact = layer.with_recipe(Recipe::wide)(ctx, rows);
      if (is_guarded) guard(ctx, stage, layer, rows, exact);
      if (audits_)
        expected_[stage] = {exact, cat(name_of(recipes_.contains(stage) ? recipes_.at(stage) : *recipe)), kGemmBound};
    });
  }
  const auto chosen = recipes_.find(stage);
  return chosen == recipes_.end() ? std::nullopt : std::optional(chosen->second);
}

void Audit::guard(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x,
                  const Tensor& exact) {
  const Bands wanted = Bands::sampled(ctx, exact);
  const auto errors_in = [&](const nn::Linear& tried) {
    return errors_of(runs_, Bands::sampled(ctx, tried(ctx, x)), wanted);
  };
  const ModalityErrors in_int8 = errors_in(layer);
  if (worst(in_int8) <= kGuardBound) return;
  const nn::Linear safer = layer.with_recipe(Recipe::e4m3_token);
  if (worst(in_int8) > worst(errors_in(safer))) move_layer(stage, safer, in_int8);
}

bool Audit::accepts_rows(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x,
                         const Tensor& coarseness) {
  if (coarseness_.bytes() < coarseness.bytes())
    coarseness_ = host_memory_for(ctx.device(), coarseness.bytes()).reinterpret(DType::f32, coarseness.shape());
  ctx.copy(coarseness, coarseness_.slice_rows(0, coarseness.rows()));
  ctx.synchronize();
  std::vector<RowRun> suspects;
  for (const int64_t row : suspects_[stage].take({coarseness_.data<float>(), static_cast<size_t>(x.rows())})) {
    const auto segment = std::ranges::upper_bound(segments_, first_row_ + row, {}, &models::h3::Segment::end);
    suspects.push_back({row, 1, modality_of(segment == segments_.end() ? Role::video : segment->role)});
  }
  if (suspects.empty()) return true;

  const RowSource rows = gather(ctx, suspects, x);
  const nn::Linear wide = layer.with_recipe(Recipe::wide);
  const Bands exact = Bands::sampled(ctx, wide(ctx, rows));
  const auto worst_rows_of = [&](const nn::Linear& tried) {
    return errors_of(suspects, Bands::sampled(ctx, tried(ctx, rows)), exact, Pool::run);
  };
  const ModalityErrors in_int8 = worst_rows_of(layer);
  if (worst(in_int8) <= kGemmBound) return true;
  const nn::Linear e4m3 = layer.with_recipe(Recipe::e4m3_token);
  move_layer(stage, worst(worst_rows_of(e4m3)) <= kGemmBound ? e4m3 : wide, in_int8);
  return false;
}

void Audit::move_layer(const std::string& stage, const nn::Linear& safer, const ModalityErrors& in_int8) {
  const Recipe recipe = recipes_[stage] = std::ranges::max(safer.recipes());
  guarded_.push_back({stage, name_of(Recipe::int8_hadamard), in_int8, name_of(recipe)});
  if (expected_.contains(stage)) expected_.at(stage).mode = name_of(recipe);
}

Audit::Trial Audit::try_attention(Context& ctx, const Heads& heads, AttentionOptions options) const {
  if (BlockSparsity& sparsity = options.sparsity) {
    const int64_t blocks = sparsity.blocks(heads.q.rows());
    sparsity.chosen_blocks = ctx.empty({heads.query_heads(), blocks, blocks}, DType::u8);
  }
  return {sample(ctx, ops::attention(ctx, copy_of(ctx, heads, heads.q.dtype()), options)),
          options.sparsity.chosen_blocks};
}

Tensor Audit::dense_rows(Context& ctx, const Heads& heads, const HeadTransform& transform) const {
  Heads transformed = copy_of(ctx, heads, heads.q.dtype());
  ops::transform_heads(ctx, transformed, transform);
  transformed.q = sample(ctx, transformed.q);
  return ops::attention(ctx, transformed);
}

Tensor Audit::sparse_rows(Context& ctx, const Heads& heads, AttentionOptions options, const Tensor& blocks,
                          DType dtype) const {
  // Only the query blocks that hold sampled rows keep their lists.
  BlockSparsity& sparsity = options.sparsity;
  sparsity.block_mask = ctx.empty(blocks.shape(), DType::u8);
  ctx.fill_zero(sparsity.block_mask);
  const std::vector<int64_t> block_of = blocks_of_rows(ctx, sparsity, heads.q.rows());
  std::set<int64_t> sampled;
  for (const RowRun& run : runs_) sampled.insert(block_of.begin() + run.begin, block_of.begin() + run.begin + run.rows);
  for (const int64_t block : sampled) {
    const auto list = [&](const Tensor& all) { return all.slice_cols(block * all.dim(2), (block + 1) * all.dim(2)); };
    ctx.copy(list(blocks), list(sparsity.block_mask));
  }
  if (sparsity.gate) sparsity.gate = ops::cast(ctx, sparsity.gate, dtype);
  options.mode = AttentionMode::exact;
  return sample(ctx, ops::attention(ctx, copy_of(ctx, heads, dtype), options));
}

AttentionMode Audit::guard_attention(Context& ctx, const std::string& stage, const Heads& heads,
                                     const AttentionOptions& options) {
  // Successive blocks try different heads.
  const int64_t first = std::ssize(seen_) % std::max<int64_t>(heads.query_heads() - kGuardedHeads + 1, 1);
  nn::HeadRange some = tried_heads(heads, options, first, kGuardedHeads);
  Trial trial = try_attention(ctx, some.heads, some.options);
  const Tensor exact = options.sparsity ? sparse_rows(ctx, some.heads, some.options, trial.blocks, heads.q.dtype())
                                        : dense_rows(ctx, some.heads, options.transform);
  const ModalityErrors found = errors(ctx, trial.rows, exact);
  if (worst(found) <= bound_of(options.mode)) return options.mode;
  AttentionMode& mode = some.options.mode;
  mode = mode == AttentionMode::int8_fp8 ? AttentionMode::int8 : AttentionMode::exact;
  if (mode == AttentionMode::int8 &&
      worst(errors(ctx, try_attention(ctx, some.heads, some.options).rows, exact)) > bound_of(mode))
    mode = AttentionMode::exact;
  guarded_.push_back({stage, name_of(options.mode), found, name_of(mode)});
  return modes_[stage] = mode;
}

void Audit::expect_attention(Context& ctx, const std::string& stage, const Heads& heads,
                             const AttentionOptions& options) {
  const Shape shape{sampled_rows_, heads.q.cols()};
  const Tensor dense = ctx.empty(shape, heads.q.dtype());
  const Tensor sparse = options.sparsity ? ctx.empty(shape, DType::f32) : Tensor();
  for (int64_t first = 0; first < heads.query_heads(); first += kHeadsAtOnce) {
    const nn::HeadRange some = tried_heads(heads, options, first, kHeadsAtOnce);
    ctx.copy(dense_rows(ctx, some.heads, options.transform), some.of(dense));
    if (!sparse) continue;
    const Tensor blocks = try_attention(ctx, some.heads, some.options).blocks;
    ctx.copy(sparse_rows(ctx, some.heads, some.options, blocks, DType::f32), some.of(sparse));
  }
  const std::string mode(name_of(options.mode));
  expected_[stage] = sparse ? Expected{sparse, cat(mode, " ", models::h3::sparse_name(options.sparsity.method)),
                                       bound_of(options.mode), dense}
                            : Expected{dense, mode, bound_of(options.mode)};
}

AttentionMode Audit::before_attention(Context& ctx, const std::string& stage, const Heads& heads,
                                      const AttentionOptions& options) {
  AttentionOptions chosen = options;
  if (modes_.contains(stage)) chosen.mode = modes_.at(stage);
  const bool is_sparse = static_cast<bool>(options.sparsity);
  const auto is_quantised = [&] { return chosen.mode != AttentionMode::exact; };
  if (!(is_quantised() || (audits_ && is_sparse)) || !seen_.emplace(stage, is_sparse).second) return chosen.mode;
  timed(ctx, [&] {
    if (is_quantised()) chosen.mode = guard_attention(ctx, stage, heads, chosen);
    if (audits_ && (is_quantised() || is_sparse)) expect_attention(ctx, stage, heads, chosen);
  });
  return chosen.mode;
}

Tensor Audit::observe(Context& ctx, const std::string& stage, const Tensor& value) {
  timed(ctx, [&] {
    const Expected expected = expected_.extract(stage).mapped();
    const Tensor rows = sample(ctx, value);
    report_.stages.push_back({stage, expected.mode, expected.bound, errors(ctx, rows, expected.rows), {}});
    if (expected.dense_rows) report_.stages.back().from_dense = errors(ctx, rows, expected.dense_rows);
  });
  return value;
}

ModalityErrors Audit::errors(Context& ctx, const Tensor& actual, const Tensor& exact) const {
  return errors_of(runs_, Bands::whole(ctx, actual), Bands::whole(ctx, exact));
}

}  // namespace halfbyte::jobs
