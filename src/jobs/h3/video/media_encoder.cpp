#include "jobs/h3/video/media_encoder.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>
#include <random>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/scalar.h"

namespace halfbyte::jobs {
namespace {

constexpr uint32_t kPosteriorSeed = 42;

h3::LatentSize size_of(const ClipDecoder& vaes, const Media& media) {
  const h3_vae::VideoConfig& video = vaes.video_vae().config();
  h3::LatentSize size;
  if (const Tensor& frames = media.frames)
    size = {video.latents_of(frames.rows()), frames.dim(1) / video.space_ratio(), frames.dim(2) / video.space_ratio()};
  if (media.sound) size.audio_steps = ceil_div(media.sound.cols(), vaes.audio_vae().config().hop());
  return size;
}

Tensor video_latents(const h3_vae::VideoConfig& config, const Tensor& moments, const Encoding& how) {
  Shape shape = moments.shape();
  shape[0] /= 2;
  const Tensor& noise = how.posterior_noise;
  require(!noise || noise.shape() == shape, "the posterior's noise is ", noise.shape(), ", but must be ", shape);
  const Tensor latents = how.is_sampled
                             ? sampled_latents(config, moments, noise ? noise : torch_normal(shape, kPosteriorSeed))
                             : mean_latents(config, moments);
  shape.insert(shape.begin(), 1);
  return latents.reshape(shape);
}

}  // namespace

h3::Latents blank_latents(const ClipDecoder& vaes, const Media& media) {
  const h3::LatentSize size = size_of(vaes, media);
  h3::Latents blank;
  if (media.frames) {
    vaes.video_vae().check_encoder();
    blank.video = Tensor::zeros(size.video_shape(vaes.video_vae().config().latent_channels), DType::f32);
  }
  if (media.sound) {
    vaes.audio_vae().check_encoder();
    blank.audio = Tensor::zeros(size.audio_shape(vaes.audio_vae().config().latent_channels), DType::f32);
  }
  return blank;
}

int64_t encoding_bytes(const ClipDecoder& vaes, const Media& media) {
  const Tensor& frames = media.frames;
  return std::max(
      frames ? vaes.video_vae().encoder_bytes(vaes.options(), {frames.rows(), frames.dim(1), frames.dim(2)}) : 0,
      media.sound ? vaes.audio_vae().encoder_bytes(size_of(vaes, media).audio_steps) : 0);
}

std::vector<h3::Latents> encode_media(const ClipDecoder& vaes, const std::vector<Encoding>& work,
                                      const Progress& progress) try {
  std::vector<h3::Latents> results(work.size());
  if (work.empty()) return results;
  Context ctx(vaes.options());
  std::map<std::pair<Shape, size_t>, Tensor> known;
  const auto once = [&](const Tensor& input, const auto& encode) {
    Tensor& result = known[{input.shape(), hash_of(input)}];
    if (!result) result = encode(input);
    ctx.arena().trim();
    return result;
  };
  std::optional<h3_vae::VideoEncoder> encoder;
  // A picture needs a third of the weights, and a clip all, so they do not take turns.
  for (const h3::ConditionKind kind : {h3::ConditionKind::image, h3::ConditionKind::video}) {
    for (size_t index = 0; index < work.size(); ++index) {
      if (work[index].media.kind() != kind) continue;
      if (!encoder) encoder.emplace(ctx, vaes.video_vae());
      const Tensor moments =
          once(work[index].media.frames, [&](const Tensor& frames) { return encoder->moments(frames, progress); });
      results[index].video = video_latents(vaes.video_vae().config(), moments, work[index]);
    }
    encoder.reset();
  }
  for (size_t index = 0; index < work.size(); ++index) {
    if (!work[index].media.sound) continue;
    results[index].audio = once(work[index].media.sound, [&](const Tensor& sound) {
      return channels_first(vaes.audio_vae().encode(ctx, sound, progress));
    });
  }
  return results;
} catch (const OutOfMemory& shortage) {
  shortage.advise("The VAEs' encoders need less for pictures than for clips, and for shorter sounds");
}

// PyTorch fills the tensor with uniform values, and then turns each run of 16 into 8 Box-Muller pairs. A last run that
// is not whole is drawn again, overlapping the one before it.
Tensor torch_normal(const Shape& shape, uint32_t seed) {
  constexpr int64_t kRun = 16;
  Tensor draws = Tensor::empty(shape, DType::f32);
  const int64_t count = draws.size();
  require(count >= kRun, "a picture's latents have ", count, " values, but its noise needs ", kRun, " or more");
  std::mt19937 bits(seed);
  const auto uniform = [&] { return static_cast<float>(bits() & 0xFFFFFFU) * 0x1p-24F; };
  const auto make_normal = [](float* run) {
    for (int64_t j = 0; j < kRun / 2; ++j) {
      const float radius = std::sqrt(-2 * std::log(1 - run[j]));
      const float angle = 2 * std::numbers::pi_v<float> * run[j + kRun / 2];
      run[j] = radius * std::cos(angle);
      run[j + kRun / 2] = radius * std::sin(angle);
    }
  };
  auto* values = draws.data<float>();
  std::generate_n(values, count, uniform);
  for (int64_t first = 0; first + kRun <= count; first += kRun) make_normal(values + first);
  if (count % kRun != 0) {
    std::generate_n(values + count - kRun, kRun, uniform);
    make_normal(values + count - kRun);
  }
  return draws;
}

}  // namespace halfbyte::jobs
