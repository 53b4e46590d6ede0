// H3 calibrates on model calls from its own sampling runs: small clips of several shapes, at all their noise levels.
#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/arena.h"
#include "core/error.h"
#include "core/random.h"
#include "core/transfer.h"
#include "jobs/convert/calibration/output_metrics.h"
#include "jobs/convert/calibration/subject.h"
#include "jobs/h3/sample/sample.h"
#include "ops/backward.h"
#include "ops/solver.h"
#include "selftest/operands.h"

namespace halfbyte::jobs {
namespace {

using models::DiffusionCall, models::LatentRows;

struct Clip {
  int64_t width;
  int64_t height;
  int64_t frames;
};

/// Of about a thousand rows each.
constexpr std::array<Clip, 4> kClips{{{448, 256, 22}, {256, 256, 56}, {256, 448, 22}, {320, 192, 73}}};
constexpr int64_t kSteps = 8;
/// Calls of one run are much alike, so it gives only one in three, and the next run others.
constexpr int64_t kStepsPerSample = 3;
/// Audio has a few rows among video's thousands. Together they count for this share of the video's.
constexpr float kAudioShare = 0.5F;
/// Less than for text, since noise and noise levels are the same in use as in calibration.
constexpr float kDamping = 0.05F;
/// Errors of these last blocks are taken to reach the output heads through the residual stream, less surely with
/// each block between.
constexpr int64_t kBlocksBeforeHeads = 4;
constexpr double kTrustInHeads = 0.85;
constexpr uint64_t kHeldOutSeed = 1'000'000;

/// Shows each call of a denoiser to `watch`, with the first block's input and the velocity on the host.
class WatchedDenoiser final : public models::DiffusionModel {
 public:
  struct Call {
    DiffusionCall call;
    LatentRows noisy;
    Tensor hidden;
    LatentRows velocity;
  };
  using Watch = std::function<void(const h3::Packing&, const Call&)>;

  WatchedDenoiser(Context& ctx, h3::Denoiser& denoiser, const Watch& watch)
      : ctx_(ctx), denoiser_(denoiser), watch_(watch) {}

  void prepare(std::span<const models::Sigmas> coming) override { denoiser_.prepare(coming); }
  LatentRows velocity(const LatentRows& noisy, const DiffusionCall& call, const nn::Probe& /*probe*/) override {
    nn::Recorder recorder({"hidden"});
    LatentRows velocity = denoiser_.velocity(noisy, call, nn::Probe(recorder));
    watch_(denoiser_.packing(), {call,
                                 {noisy.video.clone(), noisy.audio.clone()},
                                 recorder.result("hidden").to(ctx_.dtype()),
                                 {ctx_.download(velocity.video), ctx_.download(velocity.audio)}});
    return velocity;
  }

 private:
  Context& ctx_;
  h3::Denoiser& denoiser_;
  const Watch& watch_;
};

Tensor weights_of(const h3::Packing& packing) {
  const h3::Segment& audio = packing.segment(h3::Role::audio);
  const h3::LatentSize& size = packing.target();
  const float weight = kAudioShare * static_cast<float>(size.video_rows()) / static_cast<float>(size.audio_rows());
  std::vector<float> weights(packing.rows(), 1);
  std::fill(weights.begin() + audio.begin, weights.begin() + audio.end, std::max(weight, 1.0F));
  return Tensor::from(weights);
}

Tensor first_frame(const Tensor& video) {
  const int64_t pixels = video.dim(3) * video.dim(4);
  const Tensor by_channel = video.reshape({video.dim(1), video.dim(2) * pixels});
  return by_channel.slice_cols(0, pixels).clone().reshape({1, video.dim(1), 1, video.dim(3), video.dim(4)});
}

LoadOptions source_options(const SubjectRequest& request) {
  LoadOptions options = request.load_options();
  options.qkv_order = request.options.qkv_order.value_or("");
  return options;
}

class H3Subject final : public Subject {
 public:
  explicit H3Subject(const SubjectRequest& request)
      : request_(request), resident_(request.source, source_options(request)) {
    const CalibrationText& text = request.options.calibration;
    require(text.ids.empty(), request.source.path(),
            " is a video model, which calibrates on a file of text embeddings");
    model().reader().require_whole();
    if (text.prompt.empty()) return;
    read_text(text.prompt, given_);
    make_prompt(given_.text, given_.text_tags, {}, model().config());
  }

  Context& ctx() override { return resident_.ctx(); }
  int64_t blocks() const override { return blocks_; }
  float damping() const override { return kDamping; }

  NamedTensors draw(int64_t rows, const Progress& progress, std::vector<std::string>& /*notes*/) override {
    NamedTensors drawn;
    int64_t samples = 0;
    int64_t done = 0;
    Tensor keyframe;
    for (int64_t run = 0; done < rows; ++run) {
      // Every third clip starts from a picture, which the clip before it has made.
      const bool has_keyframe = run % 3 == 2;
      SampleRequest request = request_for(run % 2 == 0 ? given_ : SampleRequest{}, run, run - (has_keyframe ? 1 : 0));
      if (has_keyframe) request.conditions.push_back({h3::ConditionKind::first, {keyframe}});
      const SampleJob job = make_job(resident_, request);
      const auto keep = [&](const h3::Packing& packing, const WatchedDenoiser::Call& call) {
        if ((call.call.step + run) % std::min(kStepsPerSample, job.sampling.steps()) != 0) return;
        const h3::RowTimes times = packing.times(call.call.sigmas);
        const BlockSparsity sparsity = h3::sparsity_of(packing, job.sampling.sparse);
        const std::string name = cat(samples++, ".");
        drawn[name + "hidden"] = call.hidden;
        drawn[name + "positions"] = packing.positions();
        drawn[name + "timesteps"] = Tensor::from(times.timesteps);
        drawn[name + "adaln_rows"] = Tensor::from(times.adaln_rows);
        drawn[name + "weights"] = weights_of(packing);
        done += packing.rows();
        if (!sparsity) return;
        drawn[name + "tiles"] = sparsity.row_map;
        drawn[name + "vsa"] = Tensor::from(
            std::vector{static_cast<int32_t>(sparsity.prefix_blocks), static_cast<int32_t>(sparsity.top_k)});
      };
      keyframe = first_frame(run_job(job, keep, [&] { progress(std::min(done, rows), rows); }).video);
    }
    return drawn;
  }

  std::vector<Tensor> adopt(const NamedTensors& drawn) override {
    std::set<float> timesteps;
    int64_t count = 0;
    for (; drawn.contains(cat(count, ".hidden")); ++count) {
      for (const float timestep : drawn.at(cat(count, ".timesteps")).floats()) timesteps.insert(timestep);
    }
    timesteps_.assign(timesteps.begin(), timesteps.end());
    model().unload();
    ctx().arena().trim();
    std::vector<Tensor> hidden;
    for (int64_t sample = 0; sample < count; ++sample) {
      const auto part = [&](const char* name) { return drawn.at(cat(sample, ".", name)); };
      h3::BlockInputs& inputs = inputs_.emplace_back();
      inputs.adaln_rows = upload(ctx(), among_all_timesteps(part("adaln_rows"), part("timesteps").floats()));
      inputs.rotation =
          upload(ctx(), h3::rope_rotation(part("positions"), model().reader().rope_frequencies(), ctx().threads()));
      if (model().has_gates()) {
        const Tensor counts = part("vsa");
        inputs.sparsity = {.method = SparseMethod::vsa,
                           .prefix_blocks = counts.data<int32_t>()[0],
                           .top_k = counts.data<int32_t>()[1],
                           .row_map = upload(ctx(), part("tiles"))};
      }
      weights_.push_back(part("weights").floats());
      hidden.push_back(upload(ctx(), part("hidden")));
    }
    return hidden;
  }

  std::vector<float> row_weights(int64_t sample, bool /*is_first_layer*/) const override { return weights_[sample]; }

  void load_block(int64_t index) override {
    block_.reset();
    model().unload();
    block_ = model().block(index);
    later_blocks_ = blocks_ - 1 - index;
    const Tensor adaln = h3::block_adaln(model(), index, h3::time_features(model(), timesteps_));
    for (h3::BlockInputs& inputs : inputs_) inputs.adaln = adaln;
  }

  Tensor run_block(int64_t sample, const Tensor& input, const nn::Probe& probe) override {
    return block_.value().forward(ctx(), input, inputs_[sample], probe);
  }

  /// The heads read only a few directions of the residual stream, each through the layer's gate at every timestep.
  Tensor output_metric(const Residual& residual) override {
    if (later_blocks_ >= kBlocksBeforeHeads) return {};
    const Tensor gates = ctx().download(residual.gate).to(DType::f32);
    const Tensor gain = model().reader().gain("final_layer.norm");
    std::vector<Tensor> directions;
    for (const auto& [tag, name] : {std::pair(h3::Tag::video, "video"), std::pair(h3::Tag::audio, "audio")}) {
      const Tensor head = model().reader().dense(cat("final_layer.", name, "_out.weight"), ctx().threads());
      // Each stream's mean square error counts alike.
      const float share = 1 / std::sqrt(static_cast<float>(head.rows()));
      for (auto entry = static_cast<int64_t>(tag); entry < gates.rows(); entry += h3::kTags) {
        auto* values = directions.emplace_back(head.clone()).data<float>();
        for (int64_t at = 0; at < head.size(); ++at)
          values[at] *= share * gain.data<float>()[at % head.cols()] * gates.row<float>(entry)[at % head.cols()];
      }
    }
    const Tensor by_channel = ops::transposed(ctx(), upload(ctx(), join_rows(directions))).codes;
    const auto trust = static_cast<float>(std::pow(kTrustInHeads, later_blocks_ + 1));
    return tempered(ctx(), ops::multiply(ctx(), by_channel, by_channel), trust);
  }

  std::string_view measure() const override { return "velocity_error"; }

  /// The mean of the video's and the audio's relative error, over the calls of a run.
  std::vector<double> score(const std::vector<io::Checkpoint>& others, const Progress& progress) override {
    block_.reset();
    std::vector<double> scores;
    std::vector<WatchedDenoiser::Call> calls;
    const models::Poll poll = [&] { progress(std::ssize(scores), std::ssize(others)); };
    const SampleJob job = make_job(resident_, request_for({}, kHeldOutSeed, 0));
    run_job(
        job, [&](const h3::Packing& /*packing*/, const WatchedDenoiser::Call& call) { calls.push_back(call); }, poll);
    model().unload();
    ctx().arena().trim();
    for (const io::Checkpoint& checkpoint : others) {
      ResidentDenoiser other(checkpoint, request_.load_options());
      h3::Denoiser denoiser = make_denoiser(other, job, plan_job(other, job), poll);
      double sum = 0;
      for (const WatchedDenoiser::Call& call : calls) {
        const LatentRows velocity = denoiser.velocity(call.noisy, call.call, {});
        sum += selftest::relative_error(other.ctx().download(velocity.video), call.velocity.video) +
               selftest::relative_error(other.ctx().download(velocity.audio), call.velocity.audio);
      }
      scores.push_back(sum / static_cast<double>(2 * calls.size()));
    }
    return scores;
  }

 private:
  h3::Model& model() { return resident_.model(); }

  SampleRequest request_for(SampleRequest request, uint64_t seed, size_t shape) {
    const Clip& clip = kClips[shape % kClips.size()];
    request.width = clip.width;
    request.height = clip.height;
    request.frames = clip.frames;
    // Apart from the small seeds that users try first.
    request.seed = Random(seed).fork("calibration").bits(0);
    request.text_tokens = static_cast<int64_t>(32 + request.seed % 128);
    try {
      const Sampling own = sampling_of(resident_, request);
      if (own.schedule) request.steps = std::min(own.steps(), kSteps);
    } catch (const Error&) {
      // The model does not say how it samples, or names a sampler that we lack. The usual way is near enough.
      request.sampler = runtime::Sampler::euler;
      model().has_gates() ? void(request.preset = preset_names().front()) : void(request.steps = kSteps);
    }
    return request;
  }

  h3::Latents run_job(const SampleJob& job, const WatchedDenoiser::Watch& watch, const models::Poll& poll) {
    const Sampling& sampling = job.sampling;
    h3::Denoiser denoiser = make_denoiser(resident_, job, plan_job(resident_, job), poll);
    WatchedDenoiser watched(ctx(), denoiser, watch);
    const runtime::SamplerRun run{sampling.sampler, sampling.shifts,
                                  runtime::make_sigmas(sampling.levels, sampling.shifts)};
    return h3::from_rows(runtime::denoise(ctx(), watched, run, h3::to_rows(job.noise)), h3::size_of(job.noise));
  }

  /// All samples share one AdaLN table, so that a block's AdaLN layer is read once.
  Tensor among_all_timesteps(const Tensor& adaln_rows, const std::vector<float>& own) const {
    std::vector<int32_t> rows(adaln_rows.data<int32_t>(), adaln_rows.data<int32_t>() + adaln_rows.size());
    for (int32_t& row : rows) {
      const int64_t index = std::ranges::lower_bound(timesteps_, own.at(row / h3::kTags)) - timesteps_.begin();
      row = static_cast<int32_t>(index * h3::kTags + row % h3::kTags);
    }
    return Tensor::from(rows);
  }

  SubjectRequest request_;
  ResidentDenoiser resident_;
  int64_t blocks_ = resident_.model().config().blocks;
  SampleRequest given_;  ///< with the user's prompt, if any
  std::vector<float> timesteps_;
  std::vector<h3::BlockInputs> inputs_;
  std::vector<std::vector<float>> weights_;
  std::optional<h3::Block> block_;
  int64_t later_blocks_ = 0;
};

}  // namespace

std::unique_ptr<Subject> open_h3_subject(const SubjectRequest& request) { return std::make_unique<H3Subject>(request); }

}  // namespace halfbyte::jobs
