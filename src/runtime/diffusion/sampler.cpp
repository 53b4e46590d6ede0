#include "runtime/diffusion/sampler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/choice.h"

namespace halfbyte::runtime {
namespace {

Tensor download_finite(Context& ctx, const Tensor& velocity, std::string_view stream, int64_t step) {
  Tensor host = ctx.download(velocity);
  require(std::all_of(host.data<float>(), host.data<float>() + host.size(), [](float v) { return std::isfinite(v); }),
          "step ", step + 1, " gave NaN or infinity in the ", stream,
          ". `halfbyte inspect --verify` finds damaged weights; a LoRA's strength or alpha may also be far too large");
  return host;
}

}  // namespace

std::string_view name_of(Sampler sampler) { return sampler == Sampler::euler ? "euler" : "res_multistep"; }

Sampler parse_sampler(std::string_view text) { return parse_choice("sampler", text, kSamplers); }

Schedule default_schedule(Sampler sampler) { return sampler == Sampler::euler ? Schedule::linspace : Schedule::simple; }

Trajectory::Trajectory(Sampler sampler, std::vector<Sigmas> sigmas, const Shifts& shifts, const LatentRows& noise)
    : sampler_(sampler),
      sigmas_(std::move(sigmas)),
      shifts_(shifts),
      video_{noise.video.clone(), Tensor::zeros(noise.video.shape(), DType::f32)},
      audio_{noise.audio.clone(), Tensor::zeros(noise.audio.shape(), DType::f32)} {}

void Trajectory::advance(const LatentRows& velocity) {
  const Sigmas now = sigmas_.at(step_);
  const Sigmas next = sigmas_.at(step_ + 1);
  const auto euler = [](double sigma, double next_sigma) { return Mix{next_sigma / sigma, 1 - next_sigma / sigma, 0}; };
  const bool is_euler = sampler_ == Sampler::euler || step_ == 0 || next.video == 0;
  const Mix video = is_euler ? euler(now.video, next.video) : second_order_mix();
  apply(video, now.video, velocity.video, video_);
  apply(is_euler ? euler(now.audio, next.audio) : carried_to_audio(video), now.audio, velocity.audio, audio_);
  ++step_;
}

Trajectory::Mix Trajectory::second_order_mix() const {
  const double sigma = sigmas_[step_].video;
  const double h = std::log(sigma / sigmas_[step_ + 1].video);
  const double c = std::log(sigma / sigmas_[step_ - 1].video) / h;
  const double phi1 = std::expm1(-h) / -h;
  const double phi2 = (phi1 - 1) / -h;
  return {std::exp(-h), h * (phi1 - phi2 / c), h * phi2 / c};
}

Trajectory::Mix Trajectory::carried_to_audio(const Mix& mix) const {
  const auto carry = [&](size_t step) { return sigmas_[step].video / sigmas_[step].audio; };
  const double clean_carry = shifts_.video / shifts_.audio;  // the limit of `carry` at sigma 0
  const double back = 1 / carry(step_ + 1);
  return {mix.latent * carry(step_) * back, mix.clean * clean_carry * back, mix.last_clean * clean_carry * back};
}

void Trajectory::apply(const Mix& mix, double sigma, const Tensor& velocity, Stream& stream) {
  HB_ASSERT(velocity.shape() == stream.rows.shape());
  const auto* v = velocity.data<float>();
  auto* x = stream.rows.data<float>();
  auto* last_clean = stream.last_clean.data<float>();
  for (int64_t i = 0, count = velocity.size(); i < count; ++i) {
    const double clean = x[i] + sigma * v[i];
    x[i] = static_cast<float>(mix.latent * x[i] + mix.clean * clean + mix.last_clean * last_clean[i]);
    last_clean[i] = static_cast<float>(clean);
  }
}

LatentRows denoise(Context& ctx, models::DiffusionModel& model, const SamplerRun& run, const LatentRows& noise,
                   const nn::Probe& probe) {
  Trajectory trajectory(run.sampler, run.sigmas, run.shifts, noise);
  const int64_t steps = std::ssize(run.sigmas) - 1;
  for (int64_t step = 0; step < steps; ++step) {
    model.prepare(std::span(run.sigmas).subspan(step, steps - step));
    const LatentRows velocity =
        model.velocity(trajectory.rows(), {run.sigmas[step], run.sigmas[step + 1], run.shifts, step, run.cache}, probe);
    trajectory.advance(
        {download_finite(ctx, velocity.video, "video", step), download_finite(ctx, velocity.audio, "audio", step)});
    if (run.after_step) run.after_step(step, trajectory);
  }
  return trajectory.rows();
}

}  // namespace halfbyte::runtime
