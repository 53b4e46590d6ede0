#include "models/h3/denoiser.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "nn/pacer.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"

namespace halfbyte::models::h3 {
namespace {

Tensor upload_rotation(const Model& model, const Tensor& positions) {
  Context& ctx = model.context();
  return ctx.upload(rope_rotation(positions, model.reader().rope_frequencies(), ctx.threads()));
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

// All that stays for the run is taken from the arena before anything that does not, so that the rest is one piece.
Denoiser::Denoiser(Model& model, const Prompt& prompt, const LatentSize& target, std::vector<Sigmas> calls, Poll poll)
    : model_(model),
      ctx_(model.context()),
      poll_(std::move(poll)),
      calls_(std::move(calls)),
      packing_(prompt.text_tags, prompt.conditions, target),
      rotation_(upload_rotation(model, packing_.positions())),
      text_(ctx_.empty({prompt.text.rows(), model.config().hidden}, ctx_.dtype())),
      video_{model.layer("video_patch_proj"), model.layer("final_layer.video_out")},
      audio_{model.layer("audio_patch_proj"), model.layer("final_layer.audio_out")},
      final_gain_(model.gain("final_layer.norm")) {
  for (const Condition& condition : prompt.conditions) conditions_.push_back(to_rows(condition.latents));
  refine_text(prompt.text.to(ctx_.dtype()));
  make_tables(0);
}

void Denoiser::refine_text(const Tensor& text) {
  const Config& config = model_.config();
  if (text.cols() != config.text_width) {
    ctx_.copy(text, text_);
    return;
  }
  model_.layer("condition_proj")(ctx_, RowSource::plain(ctx_.upload(text)), text_);
  for (int64_t index = 0; index < config.refiner_blocks; ++index) {
    model_.refiner_block(index).forward(ctx_, text_, {}, {}, text_);
    if (poll_) poll_();
  }
  const Tensor gain = model_.gain("token_refiner.final_norm");
  ctx_.copy(ops::materialize(ctx_, RowSource::norm(text_, gain, config.final_norm_eps)), text_);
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
    for (int64_t begin = 0; begin < rows.rows(); begin += kChunkRows) {
      const int64_t end = std::min(begin + kChunkRows, rows.rows());
      const Tensor projected = (is_video ? video_ : audio_).in(ctx_, RowSource::plain(rows.slice_rows(begin, end)));
      ctx_.copy(ops::cast(ctx_, projected, hidden.dtype()), target.slice_rows(begin, end));
    }
  }
}

Tensor Denoiser::run_blocks(Tensor x, const AdalnTables::Step& tables, const Tensor& adaln_rows,
                            const nn::Probe& probe) {
  const Tensor out = x;
  x = probe(ctx_, "hidden", x);
  const int64_t blocks = model_.config().blocks;
  nn::Pacer pacer(ctx_);
  for (int64_t index = 0; index < blocks; ++index) {
    const BlockInputs inputs{tables.of_block(index), adaln_rows, rotation_, ctx_.options().attention};
    x = model_.block(index, (index + 1) % blocks).forward(ctx_, x, inputs, probe.scope("blocks", index), out);
    pacer.end_block();
    if (poll_) poll_();
  }
  return x;
}

Tensor Denoiser::head(const nn::Linear& layer, const Tensor& x, const Tensor& shift_and_scale) const {
  const int64_t hidden = x.cols();
  Tensor out = ctx_.empty({x.rows(), layer.outputs()}, DType::f32);
  const Tensor zeros = ctx_.empty({std::min(kChunkRows, x.rows())}, DType::i32);
  ctx_.fill_zero(zeros);
  for (int64_t begin = 0; begin < x.rows(); begin += kChunkRows) {
    const int64_t end = std::min(begin + kChunkRows, x.rows());
    const Modulation modulation{.scale = shift_and_scale.slice_cols(hidden, 2 * hidden),
                                .shift = shift_and_scale.slice_cols(0, hidden),
                                .table_rows = zeros.slice_rows(0, end - begin)};
    const Tensor wide = ops::cast(ctx_, x.slice_rows(begin, end), DType::f32);
    layer(ctx_, RowSource::norm(wide, final_gain_, model_.config().final_norm_eps, modulation),
          out.slice_rows(begin, end));
  }
  return ctx_.download(out);
}

LatentRows Denoiser::velocity(const LatentRows& noisy, int64_t step, const nn::Probe& probe) {
  const RowTimes times = packing_.times(calls_.at(step));
  if (!tables_.has(times.timesteps)) make_tables(step);
  const Tensor host_adaln_rows = Tensor::from(times.adaln_rows);
  if (probe.is_on()) {
    probe(ctx_, "position_ids", packing_.positions());
    probe(ctx_, "timesteps", Tensor::from(times.timesteps));
    probe(ctx_, "adaln_rows", host_adaln_rows);
  }
  const AdalnTables::Step tables = tables_.upload(ctx_, times.timesteps);
  const Tensor adaln_rows = ctx_.upload(host_adaln_rows);
  const Tensor hidden = ctx_.empty({packing_.rows(), model_.config().hidden}, ctx_.dtype());
  embed(noisy, hidden);
  const Tensor x = run_blocks(hidden, tables, adaln_rows, probe);

  LatentRows result;
  for (const Segment& segment : packing_.segments()) {
    if (segment.role != Role::video && segment.role != Role::audio) continue;
    const bool is_video = segment.role == Role::video;
    const int64_t timestep = times.adaln_rows[segment.begin] / kTags;
    (is_video ? result.video : result.audio) =
        head((is_video ? video_ : audio_).out, x.slice_rows(segment.begin, segment.end),
             tables.final.slice_rows(timestep, timestep + 1));
  }
  return result;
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
  Context& ctx = model.context();
  return {block_adaln(model, index, time_features(model, times.timesteps)), ctx.upload(Tensor::from(times.adaln_rows)),
          upload_rotation(model, positions), ctx.options().attention};
}

}  // namespace halfbyte::models::h3
