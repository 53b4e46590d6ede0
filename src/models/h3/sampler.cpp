#include "models/h3/sampler.h"

#include <cmath>
#include <utility>

#include "core/choice.h"

namespace halfbyte::models::h3 {

std::string_view name_of(Sampler sampler) { return sampler == Sampler::euler ? "euler" : "res_multistep"; }

Sampler parse_sampler(std::string_view text) {
  return parse_choice("sampler", text, {Sampler::euler, Sampler::res_multistep});
}

Schedule usual_schedule(Sampler sampler) { return sampler == Sampler::euler ? Schedule::linspace : Schedule::simple; }

Trajectory::Trajectory(Sampler sampler, std::vector<Sigmas> levels, const Shifts& shifts, const LatentRows& noise)
    : sampler_(sampler),
      levels_(std::move(levels)),
      shifts_(shifts),
      video_{noise.video.clone(), Tensor::zeros(noise.video.shape(), DType::f32)},
      audio_{noise.audio.clone(), Tensor::zeros(noise.audio.shape(), DType::f32)} {}

void Trajectory::advance(const LatentRows& velocity) {
  const Sigmas now = levels_.at(step_);
  const Sigmas next = levels_.at(step_ + 1);
  const auto euler = [](double sigma, double next_sigma) { return Mix{next_sigma / sigma, 1 - next_sigma / sigma, 0}; };
  const bool is_euler = sampler_ == Sampler::euler || step_ == 0 || next.video == 0;
  const Mix video = is_euler ? euler(now.video, next.video) : second_order_mix();
  apply(video, now.video, velocity.video, video_);
  apply(is_euler ? euler(now.audio, next.audio) : carried_to_audio(video), now.audio, velocity.audio, audio_);
  ++step_;
}

Trajectory::Mix Trajectory::second_order_mix() const {
  const double sigma = levels_[step_].video;
  const double h = std::log(sigma / levels_[step_ + 1].video);
  const double c = std::log(sigma / levels_[step_ - 1].video) / h;
  const double phi1 = std::expm1(-h) / -h;
  const double phi2 = (phi1 - 1) / -h;
  return {std::exp(-h), h * (phi1 - phi2 / c), h * phi2 / c};
}

Trajectory::Mix Trajectory::carried_to_audio(const Mix& mix) const {
  const auto carry = [&](size_t step) { return levels_[step].video / levels_[step].audio; };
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

}  // namespace halfbyte::models::h3
