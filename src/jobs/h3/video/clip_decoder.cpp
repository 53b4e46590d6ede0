#include "jobs/h3/video/clip_decoder.h"

#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/h3/video/prompts.h"

namespace halfbyte::jobs {
namespace {

/// One step of 16-bit audio.
constexpr float kAudibleSwing = 0x1p-15F;
/// A loud transient may touch full scale for a few samples without harm.
constexpr double kHarmlessClipping = 1e-3;

Tensor swap_outer_axes(const Tensor& source) {
  const int64_t steps = source.dim(2);
  Tensor swapped = Tensor::empty({source.dim(1), source.dim(0), steps}, source.dtype());
  for (int64_t index = 0; index < source.dim(1); ++index) {
    copy(source.slice_cols(index * steps, (index + 1) * steps),
         swapped.slice_rows(index, index + 1).reshape({source.dim(0), steps}));
  }
  return swapped;
}

Tensor without_batch(const Tensor& tensor) {
  return tensor.reshape({tensor.shape().begin() + 1, tensor.shape().end()});
}

}  // namespace

Sound finish_sound(const Tensor& waveform, int64_t samples, int64_t sample_rate) {
  const Tensor fitted = Tensor::zeros({waveform.rows(), samples}, DType::f32);
  const int64_t kept = std::min(samples, waveform.cols());
  int64_t not_finite = 0;
  int64_t clipped = 0;
  float peak = 0;
  float swing = 0;
  for (int64_t track = 0; track < waveform.rows(); ++track) {
    float least = INFINITY;
    float most = -INFINITY;
    for (int64_t index = 0; index < kept; ++index) {
      const float value = waveform.row<float>(track)[index];
      if (!std::isfinite(value)) {
        ++not_finite;
        continue;
      }
      fitted.row<float>(track)[index] = value;
      clipped += std::abs(value) >= 1 ? 1 : 0;
      least = std::min(least, value);
      most = std::max(most, value);
    }
    peak = std::max({peak, most, -least});
    swing = std::max(swing, most - least);
  }

  const int64_t total = waveform.rows() * kept;
  const double clipped_share = static_cast<double>(clipped) / static_cast<double>(total);
  const bool is_constant = not_finite < total && swing < kAudibleSwing;
  Json::Array problems;
  if (not_finite > 0)
    problems.emplace_back(cat(not_finite, " of ", total, " audio samples are NaN or infinite, and were silenced"));
  if (is_constant) problems.emplace_back(cat("the audio is constant, at a level of ", peak, ": the clip is silent"));
  if (clipped_share > kHarmlessClipping)
    problems.emplace_back(
        cat(std::round(1000 * clipped_share) / 10, "% of the audio samples are clipped at full scale"));
  return {fitted, Json::Object{{"sample_rate", sample_rate},
                               {"samples", samples},
                               {"peak", static_cast<double>(peak)},
                               {"not_finite", not_finite},
                               {"clipped", clipped_share},
                               {"constant", is_constant},
                               {"problems", problems}}};
}

Tensor tracks_first(const Tensor& audio) { return swap_outer_axes(without_batch(audio)); }

Tensor channels_first(const Tensor& tracks) {
  require(tracks.rank() == 3, "audio latents are ", tracks.shape(), ", but must be [2, channels, steps]");
  return swap_outer_axes(tracks).reshape({1, tracks.dim(1), tracks.dim(0), tracks.dim(2)});
}

ClipDecoder::ClipDecoder(const PipelineFiles& files, const Options& options)
    : options_(exact_options(options)),
      video_vae_(open_part(Part::video_vae, files[Part::video_vae])),
      audio_vae_(open_part(Part::audio_vae, files[Part::audio_vae])) {
  video_vae_.check_decoder();
  audio_vae_.check_decoder();
}

h3_vae::VideoSize ClipDecoder::size_of(const h3::LatentSize& size) const {
  const h3_vae::VideoConfig& config = video_vae_.config();
  return {config.frames_of(size.frames), size.height * config.space_ratio(), size.width * config.space_ratio()};
}

void ClipDecoder::check(const h3::Latents& latents, std::string_view what) const {
  require(latents.video && latents.audio, what, " has no '", latents.video ? "audio" : "video",
          "', and a clip needs both");
  h3::check_latents(
      latents,
      {.video_channels = video_vae_.config().latent_channels, .audio_channels = audio_vae_.config().latent_channels},
      what);
  size_of(h3::size_of(latents));
}

int64_t ClipDecoder::bytes(const h3::LatentSize& size) const {
  return video_vae_.decoder_bytes(options_, size_of(size)) + audio_vae_.decoder_bytes(size.audio_steps);
}

int64_t ClipDecoder::least_bytes(const h3::LatentSize& size) const {
  return std::max(video_vae_.least_decoder_bytes(options_, size_of(size)), audio_vae_.decoder_bytes(size.audio_steps));
}

Tensor ClipDecoder::waveform(const h3::Latents& latents, const Progress& progress) const {
  Context ctx(options_);
  return audio_vae_.decode(ctx, tracks_first(latents.audio), progress);
}

Sound ClipDecoder::sound(const h3::Latents& latents, const Progress& progress) const {
  const int64_t rate = audio_vae_.config().sample_rate;
  const auto frames = static_cast<double>(size_of(h3::size_of(latents)).frames);
  return finish_sound(waveform(latents, progress), std::llround(frames * static_cast<double>(rate) / kFramesPerSecond),
                      rate);
}

std::shared_future<Sound> ClipDecoder::start_sound(const h3::Latents& latents, bool is_aside,
                                                   const Progress& progress) const {
  if (is_aside)
    return std::async(std::launch::async | std::launch::deferred, [this, latents] { return sound(latents); });
  std::promise<Sound> ready;
  ready.set_value(sound(latents, progress));
  return ready.get_future();
}

void ClipDecoder::frames(const h3::Latents& latents, const h3_vae::FrameSink& sink,
                         const h3_vae::VideoDecodeOptions& how) try {
  if (!ctx_) ctx_ = std::make_unique<Context>(options_);
  if (!decoder_) decoder_ = std::make_unique<h3_vae::VideoDecoder>(*ctx_, video_vae_);
  bytes_held_ = video_vae_.least_decoder_bytes(options_, size_of(h3::size_of(latents)));
  decoder_->decode(without_batch(latents.video), sink, how);
  ctx_->arena().trim();
} catch (const OutOfMemory& shortage) {
  release();
  shortage.advise("Decode fewer tiles at once with --max-memory, or ask for a smaller clip");
} catch (...) {
  release();
  throw;
}

void ClipDecoder::release() {
  decoder_.reset();
  ctx_.reset();
  bytes_held_ = 0;
}

}  // namespace halfbyte::jobs
