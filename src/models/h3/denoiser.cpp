#include "models/h3/denoiser.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"
#include "core/transfer.h"
#include "ops/backward.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"

namespace halfbyte::models::h3 {
namespace {

Tensor upload_rotation(const Model& model, const Tensor& positions) {
  Context& ctx = model.context();
  return ctx.upload(rope_rotation(positions, model.reader().rope_frequencies(), ctx.threads()));
}

BlockInputs inputs_at(const Model& model, int64_t index, const TimeFeatures& time, const Tensor& positions,
                      const std::vector<int32_t>& adaln_rows) {
  Context& ctx = model.context();
  return {block_adaln(model, index, time), ctx.upload(Tensor::from(adaln_rows)), upload_rotation(model, positions),
          ctx.options().attention};
}

Tensor text_on_device(Context& ctx, const Tensor& text) {
  return text.device() == ctx.device() ? ops::cast(ctx, text, ctx.dtype()) : ctx.upload(text.to(ctx.dtype()));
}

const char* output_layer(bool is_video) { return is_video ? "final_layer.video_out" : "final_layer.audio_out"; }

/// Calls `visit(begin, end)` for the runs of at most `kChunkRows` that make up `rows`.
template <class Visit>
void for_each_chunk(int64_t rows, const Visit& visit) {
  for (int64_t begin = 0; begin < rows; begin += kChunkRows) visit(begin, std::min(begin + kChunkRows, rows));
}

/// Calls `visit(is_video, its first row, its number of rows)` for the target audio and the target video.
template <class Visit>
void for_each_target(const Packing& packing, const Visit& visit) {
  for (const Segment& segment : packing.segments()) {
    if (segment.role == Role::video || segment.role == Role::audio)
      visit(segment.role == Role::video, segment.begin, segment.end - segment.begin);
  }
}

bool holds_video(Role role) { return role == Role::video || role == Role::video_condition; }

bool is_condition(Role role) { return role == Role::video_condition || role == Role::audio_condition; }

int64_t rows_in(const std::vector<Segment>& segments) {
  int64_t rows = 0;
  for (const Segment& segment : segments) rows += segment.end - segment.begin;
  return rows;
}

/// The blend of a PDD bank for one stream: each head that the step spans, by its share of the step's fall in sigma.
/// A step that does not start and end on the bank's nodes takes the nearest ones, as in ComfyUI.
std::vector<double> head_shares(int64_t heads, const DiffusionCall& call, bool is_video) {
  const auto count = static_cast<double>(heads);
  const auto node = [&](const Sigmas& at) -> int64_t {
    return std::llround((1 - shift(at.video, 1 / call.shifts.video)) * count);
  };
  const auto sigma = [&](int64_t at) {
    return shift(1 - static_cast<double>(at) / count, is_video ? call.shifts.video : call.shifts.audio);
  };
  const int64_t first = std::clamp<int64_t>(node(call.sigmas), 0, heads - 1);
  const int64_t last = std::clamp(node(call.next), first + 1, heads);
  std::vector<double> shares(heads);
  for (int64_t j = first; j < last; ++j) shares[j] = (sigma(j) - sigma(j + 1)) / (sigma(first) - sigma(last));
  return shares;
}

}  // namespace

void check_prompt(const Prompt& prompt, const Config& config) {
  const Tensor& text = prompt.text;
  require(text.rank() == 2 && text.rows() > 0 && (text.cols() == config.text_width || text.cols() == config.hidden),
          "the text is ", text.shape(), ", but must have one row or more of ", config.text_width,
          " values from the text encoder, or of ", config.hidden, " from the token refiner");
  require(is_finite(text), "the text holds NaN or infinity");
  require(std::ssize(prompt.text_tags) == text.rows(), "there are ", prompt.text_tags.size(), " text tags for ",
          text.rows(), " rows of text");
  for (size_t index = 0; index < prompt.conditions.size(); ++index) {
    check_latents(prompt.conditions[index].latents, config, cat("condition ", index));
  }
}

std::vector<Tensor> refine_texts(const Model& model, const std::vector<Tensor>& texts, const Poll& poll) {
  Context& ctx = model.context();
  const Config& config = model.config();
  std::vector<Tensor> refined;
  std::vector<size_t> raw;
  for (const Tensor& text : texts) {
    if (text.cols() == config.text_width) raw.push_back(refined.size());
    refined.push_back(text.cols() != config.text_width ? text_on_device(ctx, text)
                                                       : ctx.empty({text.rows(), config.hidden}, ctx.dtype()));
  }
  if (raw.empty()) return refined;
  {
    const nn::Linear projection = model.layer("condition_proj");
    for (const size_t i : raw) projection(ctx, RowSource::plain(text_on_device(ctx, texts[i])), refined[i]);
  }
  for (int64_t index = 0; index < config.refiner_blocks; ++index) {
    const Block block = model.refiner_block(index);
    for (const size_t i : raw) block.forward(ctx, refined[i], {}, {}, refined[i]);
    if (poll) poll();
  }
  const Tensor gain = model.gain("token_refiner.final_norm");
  for (const size_t i : raw)
    ctx.copy(ops::materialize(ctx, RowSource::norm(refined[i], gain, config.final_norm_eps)), refined[i]);
  return refined;
}

Conditioning pack(const Prompt& prompt, const LatentSize& target) {
  Conditioning packed{Packing(prompt.text_tags, prompt.conditions, target), prompt.text, prompt.is_text_refined};
  for (const Condition& condition : prompt.conditions) {
    const LatentRows rows = to_rows(condition.latents);
    for (const Tensor& stream : {rows.audio, rows.video}) {
      if (stream) packed.conditions.push_back(stream);
    }
  }
  return packed;
}

// Tensors that stay for the run are allocated first, so that the rest of the arena is one free piece.
Denoiser::Denoiser(Model& model, Conditioning conditioning, DenoiserOptions options)
    : model_(model),
      ctx_(model.context()),
      options_(std::move(options)),
      packing_(std::move(conditioning.packing)),
      conditions_(std::move(conditioning.conditions)),
      calls_hold_conditions_(conditioning.calls_hold_conditions),
      rotation_(upload_rotation(model, packing_.positions())),
      text_(ctx_.empty({packing_.segment(Role::text).end, model.config().hidden}, ctx_.dtype())),
      video_(read_projections(/*is_video=*/true)),
      audio_(read_projections(/*is_video=*/false)),
      final_gain_(model.gain("final_layer.norm")),
      sparsity_(sparsity_of(packing_, options_.sparse)) {
  require(model.has_gates() == (sparsity_.method == SparseMethod::vsa), "VSA and FastH3's gates go only together");
  const size_t wanted = calls_hold_conditions_ ? 0 : packing_.segments().size() - 3;
  require(conditions_.size() == wanted, "there are rows for ", conditions_.size(), " of ", wanted,
          " conditions' segments");
  for (Tensor& rows : conditions_) rows = upload(ctx_, rows);
  if (sparsity_) {
    sparsity_.row_map = upload(ctx_, sparsity_.row_map);
    sparsity_.pair_count = ctx_.empty({1}, DType::i64);
    ctx_.fill_zero(sparsity_.pair_count);
  }
  const Tensor& text = conditioning.text;
  const bool is_raw = !conditioning.is_text_refined && text.cols() == model.config().text_width;
  require(text.rows() == text_.rows() && (is_raw || text.cols() == text_.cols()), "the text is ", text.shape(),
          ", but the packing has ", text_.rows(), " rows of ", model.config().text_width, " or ", text_.cols(),
          " values");
  ctx_.copy(is_raw ? refine_texts(model, {text}, options_.poll)[0] : text_on_device(ctx_, text), text_);
}

Denoiser::Projections Denoiser::read_projections(bool is_video) const {
  Projections layers{model_.layer(is_video ? "video_patch_proj" : "audio_patch_proj"), {}};
  if (model_.bank_heads() == 0) layers.out = model_.layer(output_layer(is_video));
  return layers;
}

nn::Linear Denoiser::output_head(bool is_video, const DiffusionCall& call) const {
  const std::optional<nn::Linear>& single = (is_video ? video_ : audio_).out;
  return single ? *single : model_.layer(output_layer(is_video), head_shares(model_.bank_heads(), call, is_video));
}

void Denoiser::prepare(std::span<const Sigmas> coming, const std::vector<float>& fixed) {
  if (coming.empty() || (options_.adaln.has(packing_.timesteps(coming[0])) && options_.adaln.has(fixed))) return;
  check_timesteps(fixed);
  std::set<float> timesteps(fixed.begin(), fixed.end());
  for (const Sigmas& sigmas : coming.first(std::min<size_t>(coming.size(), kTableSteps))) {
    for (const float timestep : packing_.timesteps(sigmas)) timesteps.insert(timestep);
  }
  options_.adaln = {};
  options_.adaln = AdalnCache(model_, {timesteps.begin(), timesteps.end()}, options_.poll);
}

std::vector<Segment> Denoiser::called_segments(bool is_video) const {
  std::vector<Segment> segments = packing_.segments();
  std::erase_if(segments, [&](const Segment& segment) {
    return segment.role == Role::text || holds_video(segment.role) != is_video ||
           (is_condition(segment.role) && !calls_hold_conditions_);
  });
  return segments;
}

void Denoiser::project_in(bool is_video, const Tensor& rows, const Tensor& target) const {
  for_each_chunk(rows.rows(), [&](int64_t begin, int64_t end) {
    const Tensor projected = (is_video ? video_ : audio_).in(ctx_, RowSource::plain(rows.slice_rows(begin, end)));
    ctx_.copy(ops::cast(ctx_, projected, target.dtype()), target.slice_rows(begin, end));
  });
}

void Denoiser::embed(const LatentRows& noisy, const Tensor& hidden) const {
  const auto checked = [&](Role role, const Tensor& rows, int64_t count) {
    const Shape shape{count, (holds_video(role) ? video_ : audio_).in.inputs()};
    require(rows.shape() == shape && rows.dtype() == DType::f32, name_of(role), " rows must be f32 ", shape, ", not ",
            name_of(rows.dtype()), " ", rows.shape());
    return upload(ctx_, rows);
  };
  ctx_.copy(text_, hidden.slice_rows(0, text_.rows()));
  for (size_t index = 0; index < conditions_.size(); ++index) {
    const auto [role, begin, end] = packing_.segments()[index + 1];
    project_in(holds_video(role), checked(role, conditions_[index], end - begin), hidden.slice_rows(begin, end));
  }
  for (const bool is_video : {false, true}) {
    const std::vector<Segment> segments = called_segments(is_video);
    const Tensor rows = checked(segments.back().role, is_video ? noisy.video : noisy.audio, rows_in(segments));
    int64_t done = 0;
    for (const auto& [role, begin, end] : segments) {
      project_in(is_video, rows.slice_rows(done, done + end - begin), hidden.slice_rows(begin, end));
      done += end - begin;
    }
  }
}

LatentRows Denoiser::embed_backward(const Tensor& d_hidden) const {
  LatentRows result;
  for_each_target(packing_, [&](bool is_video, int64_t first, int64_t rows) {
    const nn::Linear& layer = (is_video ? video_ : audio_).in;
    const Tensor out = ctx_.empty({rows, layer.inputs()}, DType::f32);
    for_each_chunk(rows, [&](int64_t begin, int64_t end) {
      const Tensor wide = ops::cast(ctx_, d_hidden.slice_rows(first + begin, first + end), DType::f32);
      ctx_.copy(layer.backward(ctx_, wide), out.slice_rows(begin, end));
    });
    (is_video ? result.video : result.audio) = ctx_.download(out);
  });
  return result;
}

Denoiser::Pass Denoiser::begin_pass(const RowTimes& times, const AdalnCache::Step& given) const {
  const Config& config = model_.config();
  const int64_t count = std::ssize(times.timesteps);
  const Shape of_blocks{config.blocks, kTags * count, kBlockVectors * config.hidden};
  const Shape of_final{count, 2 * config.hidden};
  require(!given.blocks || (given.blocks.shape() == of_blocks && given.final.shape() == of_final),
          "the AdaLN tables are ", given.blocks.shape(), " and ", given.final.shape(), ", but ", count,
          " distinct timesteps need ", of_blocks, " and ", of_final);
  std::vector<int32_t> timestep_rows = times.adaln_rows;
  for (int32_t& row : timestep_rows) row /= static_cast<int32_t>(kTags);
  return {given.blocks ? given : options_.adaln.tables(model_, times.timesteps),
          ctx_.upload(Tensor::from(times.adaln_rows)), ctx_.upload(Tensor::from(timestep_rows))};
}

BlockInputs Denoiser::inputs_of(const Pass& pass, int64_t index) const {
  return {pass.tables.of_block(model_, index), pass.adaln_rows, rotation_, options_.attention};
}

void Denoiser::for_each_block(bool is_reversed, const Poll& poll,
                              const std::function<bool(const Block&, int64_t)>& run) {
  const int64_t blocks = model_.config().blocks;
  std::optional<Pacer> pacer;
  if (poll) pacer.emplace(ctx_);
  for (int64_t turn = 0; turn < blocks; ++turn) {
    const int64_t index = is_reversed ? blocks - 1 - turn : turn;
    if (!run(model_.block(index, is_reversed ? index - 1 : (index + 1) % blocks), index)) return;
    if (!pacer) continue;
    pacer->end_block();
    poll();
  }
}

RowSource Denoiser::final_norm(const Pass& pass, int64_t begin, int64_t end) const {
  const int64_t hidden = pass.last.cols();
  const Modulation modulation{.scale = pass.tables.final.slice_cols(hidden, 2 * hidden),
                              .shift = pass.tables.final.slice_cols(0, hidden),
                              .table_rows = pass.timestep_rows.slice_rows(begin, end)};
  const Tensor wide = ops::cast(ctx_, pass.last.slice_rows(begin, end), DType::f32);
  return RowSource::norm(wide, final_gain_, model_.config().final_norm_eps, modulation);
}

LatentRows Denoiser::heads(const Pass& pass, const DiffusionCall& call) const {
  LatentRows result;
  for (const bool is_video : {false, true}) {
    const std::vector<Segment> segments = called_segments(is_video);
    const nn::Linear layer = output_head(is_video, call);
    const Tensor out = ctx_.empty({rows_in(segments), layer.outputs()}, DType::f32);
    int64_t done = 0;
    for (const Segment& segment : segments) {
      for_each_chunk(segment.end - segment.begin, [&](int64_t begin, int64_t end) {
        layer(ctx_, final_norm(pass, segment.begin + begin, segment.begin + end),
              out.slice_rows(done + begin, done + end));
      });
      done += segment.end - segment.begin;
    }
    (is_video ? result.video : result.audio) = out;
  }
  return result;
}

Tensor Denoiser::heads_backward(const Pass& pass, const LatentRows& d_velocity) const {
  Tensor dx = ctx_.empty(pass.last.shape(), pass.last.dtype());
  ctx_.fill_zero(dx);
  for_each_target(packing_, [&](bool is_video, int64_t first, int64_t rows) {
    const Tensor dy = ctx_.upload(is_video ? d_velocity.video : d_velocity.audio);
    for_each_chunk(rows, [&](int64_t begin, int64_t end) {
      const Tensor d_normed = output_head(is_video, {}).backward(ctx_, dy.slice_rows(begin, end));
      const Tensor wide = ops::norm_backward(ctx_, final_norm(pass, first + begin, first + end), d_normed);
      ctx_.copy(ops::cast(ctx_, wide, dx.dtype()), dx.slice_rows(first + begin, first + end));
    });
  });
  return dx;
}

LatentRows Denoiser::velocity(const LatentRows& noisy, const DiffusionCall& call, const nn::Probe& probe,
                              const CallExtras& extras) {
  const Config& config = model_.config();
  const RowTimes times = call.row_timesteps.empty() ? packing_.times(call.sigmas) : packing_.times(call.row_timesteps);
  Pass pass = begin_pass(times, extras.adaln);
  if (probe.is_on()) {
    probe(ctx_, "position_ids", packing_.positions());
    probe(ctx_, "timesteps", Tensor::from(times.timesteps));
    probe(ctx_, "adaln_rows", Tensor::from(times.adaln_rows));
  }
  const Tensor hidden = ctx_.empty({packing_.rows(), config.hidden}, ctx_.dtype());
  embed(noisy, hidden);
  pass.last = probe(ctx_, "hidden", hidden);
  if (call.cache != nullptr) call.cache->before_first_block(pass.last);
  const int64_t dense_blocks = ceil_div(packing_.rows(), kSparseBlock);
  for_each_block(
      /*is_reversed=*/false, extras.poll ? extras.poll : options_.poll, [&](const Block& block, int64_t index) {
        BlockInputs inputs = inputs_of(pass, index);
        if (options_.sparse.covers(call.step, index)) inputs.sparsity = sparsity_;
        inputs.parts = Parts::of(packing_.rows());
        const auto run = [&] {
          (inputs.sparsity ? pairs_.in_sparse : pairs_.in_dense) += config.heads * dense_blocks * dense_blocks;
          pass.last = block.forward(ctx_, pass.last, inputs, probe.scope("blocks", index), hidden);
        };
        extras.wrap_block ? extras.wrap_block(index, hidden, run) : run();
        if (call.cache == nullptr) return true;
        if (index == 0 && call.cache->skip_other_blocks(pass.last)) return false;
        if (index + 1 == config.blocks) call.cache->after_last_block(pass.last);
        return true;
      });
  return heads(pass, call);
}

PairCounts Denoiser::take_pair_counts() {
  if (sparsity_) {
    pairs_.listed = *ctx_.download(sparsity_.pair_count).data<int64_t>();
    ctx_.fill_zero(sparsity_.pair_count);
  }
  return std::exchange(pairs_, {});
}

Denoiser::Pass Denoiser::forward_keeping(const LatentRows& noisy, const Sigmas& sigmas, bool keeps_attention) {
  const Config& config = model_.config();
  const int64_t rows = packing_.rows();
  Pass pass = begin_pass(packing_.times(sigmas));
  for (int64_t index = 0; index < config.blocks; ++index) {
    pass.blocks.push_back({ctx_.empty({rows, config.hidden}, ctx_.dtype()),
                           keeps_attention ? room_for_attention(ctx_, config, rows) : AttentionOutput{}});
  }
  pass.last = ctx_.empty({rows, config.hidden}, ctx_.dtype());
  embed(noisy, pass.blocks.at(0).x);
  for_each_block(/*is_reversed=*/false, options_.poll, [&](const Block& block, int64_t index) {
    const Tensor& out = index + 1 < config.blocks ? pass.blocks[index + 1].x : pass.last;
    block.forward_keeping(ctx_, pass.blocks[index], inputs_of(pass, index), out);
    return true;
  });
  const LatentRows velocity = heads(pass, {sigmas});
  pass.velocity = {ctx_.download(velocity.video), ctx_.download(velocity.audio)};
  return pass;
}

LatentRows Denoiser::backward(const Pass& pass, const LatentRows& d_velocity,
                              const std::vector<BlockGradients>& gradients) {
  const Tensor dx = heads_backward(pass, d_velocity);
  for_each_block(/*is_reversed=*/true, options_.poll, [&](const Block& block, int64_t index) {
    // Copied back, so that no block's result is left in the middle of the arena.
    ctx_.copy(block.backward(ctx_, pass.blocks[index], inputs_of(pass, index), dx, gradients.at(index)), dx);
    return true;
  });
  return embed_backward(dx);
}

void check_block_inputs(const Tensor& positions, const RowTimes& times) {
  const int64_t rows = std::ssize(times.adaln_rows);
  require(rows > 0 && positions.shape() == Shape{rows, 3} && is_finite(positions), "position_ids is ",
          positions.shape(), ", but ", rows, " rows need finite ", Shape{rows, 3});
  check_timesteps(times.timesteps);
  for (const int32_t row : times.adaln_rows) {
    require(row >= 0 && row < kTags * std::ssize(times.timesteps), "there is no AdaLN row ", row, " among the ",
            kTags * std::ssize(times.timesteps), " of ", times.timesteps.size(), " timesteps");
  }
}

BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const RowTimes& times) {
  check_block_inputs(positions, times);
  return inputs_at(model, index, time_features(model, times.timesteps), positions, times.adaln_rows);
}

BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const Tensor& time_embedding,
                         const std::vector<int32_t>& adaln_rows) {
  Context& ctx = model.context();
  require(time_embedding.rank() == 2 && time_embedding.cols() == model.config().time_width, "the time embedding is ",
          time_embedding.shape(), ", but AdaLN takes rows of ", model.config().time_width);
  const std::vector<float> unknown_times(time_embedding.rows());
  check_block_inputs(positions, {unknown_times, adaln_rows});
  const Tensor embedding = ctx.upload(time_embedding);
  // A block that was cut from a pruned file has lost the table, and shows its origin only by AdaLN's width.
  const Config& config = model.config();
  const bool is_activated = config.is_pruned() || config.basis_inputs > 0 ||
                            (config.time_hidden == 0 && config.time_width == Config{}.time_width);
  const TimeFeatures time{unknown_times, is_activated ? embedding : ops::silu(ctx, embedding)};
  return inputs_at(model, index, time, positions, adaln_rows);
}

}  // namespace halfbyte::models::h3
