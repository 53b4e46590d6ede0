#include "jobs/h3/video/clip_decoder.h"

#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/h3/video/prompts.h"

namespace halfbyte::jobs {
namespace {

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
}

void ClipDecoder::release() {
  decoder_.reset();
  ctx_.reset();
  bytes_held_ = 0;
}

}  // namespace halfbyte::jobs
