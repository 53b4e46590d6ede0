#include "models/h3/denoiser.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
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
  const auto uploaded = [&](const Tensor& text) { return ctx.upload(text.to(ctx.dtype())); };
  std::vector<Tensor> refined;
  std::vector<size_t> raw;
  for (const Tensor& text : texts) {
    if (text.cols() == config.text_width) raw.push_back(refined.size());
    refined.push_back(text.cols() != config.text_width ? uploaded(text)
                                                       : ctx.empty({text.rows(), config.hidden}, ctx.dtype()));
  }
  if (raw.empty()) return refined;
  {
    const nn::Linear projection = model.layer("condition_proj");
    for (const size_t i : raw) projection(ctx, RowSource::plain(uploaded(texts[i])), refined[i]);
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

// All that stays for the run is taken from the arena before anything that does not, so that the rest is one piece.
Denoiser::Denoiser(Model& model, const Prompt& prompt, const LatentSize& target, std::vector<Sigmas> calls, Poll poll,
                   AdalnTables tables)
    : model_(model),
      ctx_(model.context()),
      poll_(std::move(poll)),
      calls_(std::move(calls)),
      packing_(prompt.text_tags, prompt.conditions, target),
      rotation_(upload_rotation(model, packing_.positions())),
      text_(ctx_.empty({prompt.text.rows(), model.config().hidden}, ctx_.dtype())),
      video_{model.layer("video_patch_proj"), model.layer("final_layer.video_out")},
      audio_{model.layer("audio_patch_proj"), model.layer("final_layer.audio_out")},
      final_gain_(model.gain("final_layer.norm")),
      tables_(std::move(tables)) {
  for (const Condition& condition : prompt.conditions) conditions_.push_back(to_rows(condition.latents));
  ctx_.copy(prompt.is_text_refined ? prompt.text.to(ctx_.dtype()) : refine_texts(model, {prompt.text}, poll_)[0],
            text_);
  if (!tables_.has(packing_.timesteps(calls_.at(0)))) make_tables(0);
}

void Denoiser::make_tables(int64_t first_step) {
  std::set<float> timesteps;
  for (int64_t step = first_step; step < std::min(first_step + kTableSteps, std::ssize(calls_)); ++step) {
    for (const float timestep : packing_.timesteps(calls_[step])) timesteps.insert(timestep);
  }
  tables_ = {};
  tables_ = AdalnTables(model_, {timesteps.begin(), timesteps.end()}, poll_);
}

void Denoiser::embed(const LatentRows& noisy, const Tensor& hidden) const {
  for (const Segment& segment : packing_.segments()) {
    const Tensor target = hidden.slice_rows(segment.begin, segment.end);
    if (segment.role == Role::text) {
      ctx_.copy(text_, target);
      continue;
    }
    const bool is_video = segment.role == Role::video || segment.role == Role::video_condition;
    const bool is_target = segment.role == Role::video || segment.role == Role::audio;
    const LatentRows& source = is_target ? noisy : conditions_[segment.condition];
    const Tensor rows = ctx_.upload(is_video ? source.video : source.audio);
    for_each_chunk(rows.rows(), [&](int64_t begin, int64_t end) {
      const Tensor projected = (is_video ? video_ : audio_).in(ctx_, RowSource::plain(rows.slice_rows(begin, end)));
      ctx_.copy(ops::cast(ctx_, projected, hidden.dtype()), target.slice_rows(begin, end));
    });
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

Denoiser::Pass Denoiser::begin_pass(int64_t step) {
  Pass pass{packing_.times(calls_.at(step))};
  if (!tables_.has(pass.times.timesteps)) make_tables(step);
  pass.tables = tables_.upload(ctx_, pass.times.timesteps);
  pass.adaln_rows = ctx_.upload(Tensor::from(pass.times.adaln_rows));
  return pass;
}

BlockInputs Denoiser::inputs_of(const Pass& pass, int64_t index) const {
  return {pass.tables.of_block(index), pass.adaln_rows, rotation_, ctx_.options().attention};
}

void Denoiser::for_each_block(bool is_reversed, const std::function<void(const Block&, int64_t)>& run) {
  const int64_t blocks = model_.config().blocks;
  Pacer pacer(ctx_);
  for (int64_t turn = 0; turn < blocks; ++turn) {
    const int64_t index = is_reversed ? blocks - 1 - turn : turn;
    run(model_.block(index, is_reversed ? index - 1 : (index + 1) % blocks), index);
    pacer.end_block();
    if (poll_) poll_();
  }
}

RowSource Denoiser::final_norm(const Pass& pass, int64_t begin, int64_t end) const {
  const int64_t hidden = pass.last.cols();
  const int64_t timestep = pass.times.adaln_rows[begin] / kTags;
  const Tensor shift_and_scale = pass.tables.final.slice_rows(timestep, timestep + 1);
  const Modulation modulation{.scale = shift_and_scale.slice_cols(hidden, 2 * hidden),
                              .shift = shift_and_scale.slice_cols(0, hidden),
                              .table_rows = ctx_.empty({end - begin}, DType::i32)};
  ctx_.fill_zero(modulation.table_rows);
  const Tensor wide = ops::cast(ctx_, pass.last.slice_rows(begin, end), DType::f32);
  return RowSource::norm(wide, final_gain_, model_.config().final_norm_eps, modulation);
}

LatentRows Denoiser::heads(const Pass& pass) const {
  LatentRows result;
  for_each_target(packing_, [&](bool is_video, int64_t first, int64_t rows) {
    const nn::Linear& layer = (is_video ? video_ : audio_).out;
    const Tensor out = ctx_.empty({rows, layer.outputs()}, DType::f32);
    for_each_chunk(rows, [&](int64_t begin, int64_t end) {
      layer(ctx_, final_norm(pass, first + begin, first + end), out.slice_rows(begin, end));
    });
    (is_video ? result.video : result.audio) = ctx_.download(out);
  });
  return result;
}

Tensor Denoiser::heads_backward(const Pass& pass, const LatentRows& d_velocity) const {
  Tensor dx = ctx_.empty(pass.last.shape(), pass.last.dtype());
  ctx_.fill_zero(dx);
  for_each_target(packing_, [&](bool is_video, int64_t first, int64_t rows) {
    const Tensor dy = ctx_.upload(is_video ? d_velocity.video : d_velocity.audio);
    for_each_chunk(rows, [&](int64_t begin, int64_t end) {
      const Tensor d_normed = (is_video ? video_ : audio_).out.backward(ctx_, dy.slice_rows(begin, end));
      const Tensor wide = ops::norm_backward(ctx_, final_norm(pass, first + begin, first + end), d_normed);
      ctx_.copy(ops::cast(ctx_, wide, dx.dtype()), dx.slice_rows(first + begin, first + end));
    });
  });
  return dx;
}

LatentRows Denoiser::velocity(const LatentRows& noisy, int64_t step, const nn::Probe& probe) {
  Pass pass = begin_pass(step);
  if (probe.is_on()) {
    probe(ctx_, "position_ids", packing_.positions());
    probe(ctx_, "timesteps", Tensor::from(pass.times.timesteps));
    probe(ctx_, "adaln_rows", Tensor::from(pass.times.adaln_rows));
  }
  const Tensor hidden = ctx_.empty({packing_.rows(), model_.config().hidden}, ctx_.dtype());
  embed(noisy, hidden);
  pass.last = probe(ctx_, "hidden", hidden);
  for_each_block(/*is_reversed=*/false, [&](const Block& block, int64_t index) {
    pass.last = block.forward(ctx_, pass.last, inputs_of(pass, index), probe.scope("blocks", index), hidden);
  });
  return heads(pass);
}

Denoiser::Pass Denoiser::forward_keeping(const LatentRows& noisy, int64_t step, bool keeps_attention) {
  const Config& config = model_.config();
  const int64_t rows = packing_.rows();
  Pass pass = begin_pass(step);
  for (int64_t index = 0; index < config.blocks; ++index) {
    pass.blocks.push_back({ctx_.empty({rows, config.hidden}, ctx_.dtype()),
                           keeps_attention ? room_for_attention(ctx_, config, rows) : AttentionOutput{}});
  }
  pass.last = ctx_.empty({rows, config.hidden}, ctx_.dtype());
  embed(noisy, pass.blocks.at(0).x);
  for_each_block(/*is_reversed=*/false, [&](const Block& block, int64_t index) {
    const Tensor& out = index + 1 < config.blocks ? pass.blocks[index + 1].x : pass.last;
    block.forward_keeping(ctx_, pass.blocks[index], inputs_of(pass, index), out);
  });
  pass.velocity = heads(pass);
  return pass;
}

LatentRows Denoiser::backward(const Pass& pass, const LatentRows& d_velocity,
                              const std::vector<BlockGradients>& gradients) {
  const Tensor dx = heads_backward(pass, d_velocity);
  for_each_block(/*is_reversed=*/true, [&](const Block& block, int64_t index) {
    // Copied back, so that no block's result is left in the middle of the arena.
    ctx_.copy(block.backward(ctx_, pass.blocks[index], inputs_of(pass, index), dx, gradients.at(index)), dx);
  });
  return embed_backward(dx);
}

void check_block_inputs(const Tensor& positions, const RowTimes& times) {
  const int64_t rows = std::ssize(times.adaln_rows);
  require(rows > 0 && positions.shape() == Shape{rows, 3} && is_finite(positions), "position_ids is ",
          positions.shape(), ", but ", rows, " rows need finite ", Shape{rows, 3});
  for (const float timestep : times.timesteps)
    require(timestep >= 0 && timestep <= 1, "timesteps are 1 - sigma, from 0 to 1, and cannot be ", timestep);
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
  const bool is_table_row = config.is_pruned() || (config.time_hidden == 0 && config.time_width == Config{}.time_width);
  const TimeFeatures time{unknown_times, is_table_row ? embedding : ops::silu(ctx, embedding)};
  return inputs_at(model, index, time, positions, adaln_rows);
}

}  // namespace halfbyte::models::h3
