#include "jobs/h3/train/objective.h"

#include "nn/loss.h"

namespace halfbyte::jobs {
namespace {

/// a_share * a + b_share * b.
Tensor blend(double a_share, const Tensor& a, double b_share, const Tensor& b) {
  Tensor result = Tensor::empty(a.shape(), DType::f32);
  const auto* first = a.data<float>();
  const auto* second = b.data<float>();
  auto* out = result.data<float>();
  for (int64_t i = 0, size = a.size(); i < size; ++i)
    out[i] = static_cast<float>(a_share * first[i] + b_share * second[i]);
  return result;
}

}  // namespace

NoisedClip add_noise(const h3::Latents& clean, const models::Sigmas& sigmas, const Random& random) {
  const models::LatentRows rows = h3::to_rows(clean);
  const Tensor video = random.fork("video").normal_tensor(rows.video.shape());
  const Tensor audio = random.fork("audio").normal_tensor(rows.audio.shape());
  return {{blend(1 - sigmas.video, rows.video, sigmas.video, video),
           blend(1 - sigmas.audio, rows.audio, sigmas.audio, audio)},
          {blend(1, rows.video, -1, video), blend(1, rows.audio, -1, audio)}};
}

models::LatentRows guided_target(const models::LatentRows& velocity, const models::LatentRows& unprompted,
                                 double scale) {
  return {blend(scale, velocity.video, 1 - scale, unprompted.video),
          blend(scale, velocity.audio, 1 - scale, unprompted.audio)};
}

FlowLoss flow_loss(const models::LatentRows& prediction, const models::LatentRows& target, double audio_weight,
                   double share) {
  const nn::Loss video = nn::mean_squared_error(prediction.video, target.video, share);
  const nn::Loss audio = nn::mean_squared_error(prediction.audio, target.audio, share * audio_weight);
  return {video.value, audio.value * audio_weight, {video.gradient, audio.gradient}};
}

}  // namespace halfbyte::jobs
