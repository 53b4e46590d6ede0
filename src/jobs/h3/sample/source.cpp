#include "jobs/h3/sample/source.h"

#include <algorithm>

namespace halfbyte::jobs {
namespace {

using models::LatentRows;

Tensor noised(const Tensor& clean, const Tensor& noise, double sigma) {
  Tensor mixed = Tensor::empty(clean.shape(), DType::f32);
  std::transform(clean.data<float>(), clean.data<float>() + clean.size(), noise.data<float>(), mixed.data<float>(),
                 [&](float value, float draw) { return static_cast<float>((1 - sigma) * value + sigma * draw); });
  return mixed;
}

Tensor replace_rows(const Tensor& rows, const Tensor& others, const std::vector<bool>& replaced) {
  Tensor result = rows.clone();
  for (int64_t row = 0; row < std::ssize(replaced); ++row) {
    if (replaced[row]) std::copy_n(others.row<float>(row), rows.cols(), result.row<float>(row));
  }
  return result;
}

}  // namespace

SourcedDenoiser::SourcedDenoiser(h3::Denoiser& denoiser, const Source& source, const LatentRows& noise)
    : denoiser_(denoiser), source_(source), noise_(noise), clean_(h3::to_rows(source.latents)) {
  if (keeps_any()) shown_ = {noised(clean_.video, noise.video, 1 - h3::kVisualConditionTime), clean_.audio};
}

LatentRows SourcedDenoiser::start(const models::Sigmas& sigmas) const {
  if (!source_) return noise_;
  return {noised(clean_.video, noise_.video, sigmas.video), noised(clean_.audio, noise_.audio, sigmas.audio)};
}

LatentRows SourcedDenoiser::with_kept(const LatentRows& rows, const LatentRows& kept) const {
  return {replace_rows(rows.video, kept.video, source_.keeps_video),
          replace_rows(rows.audio, kept.audio, source_.keeps_audio)};
}

void SourcedDenoiser::prepare(std::span<const models::Sigmas> coming) {
  denoiser_.prepare(coming, keeps_any() ? std::vector{h3::kVisualConditionTime, 1.0F} : std::vector<float>());
}

LatentRows SourcedDenoiser::velocity(const LatentRows& noisy, const models::DiffusionCall& call,
                                     const nn::Probe& probe) {
  if (!keeps_any()) return denoiser_.velocity(noisy, call, probe);
  using enum h3::Role;
  std::vector<float> timesteps;
  for (const auto& [role, begin, end] : denoiser_.packing().segments()) {
    timesteps.resize(end, h3::timestep_of(role, call.sigmas));
    if (role != video && role != audio) continue;
    const std::vector<bool>& keeps = role == video ? source_.keeps_video : source_.keeps_audio;
    const float clean = h3::timestep_of(role == video ? video_condition : audio_condition, call.sigmas);
    for (size_t row = 0; row < keeps.size(); ++row) {
      if (keeps[row]) timesteps[begin + row] = clean;
    }
  }
  models::DiffusionCall masked = call;
  masked.row_timesteps = timesteps;
  return denoiser_.velocity(with_kept(noisy, shown_), masked, probe);
}

}  // namespace halfbyte::jobs
