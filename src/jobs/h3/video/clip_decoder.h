#pragma once

#include <future>
#include <memory>

#include "jobs/h3/video/media.h"
#include "jobs/h3/video/parts.h"
#include "models/h3/latents.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;
namespace h3_vae = models::h3_vae;

/// Samples that are ready for a file, and what was wrong with them.
struct Sound {
  Tensor waveform;  ///< f32 [tracks, samples], finite
  /// `sample_rate`, `samples`, `peak`, the `not_finite` count, the `clipped` share, whether every track is `constant`,
  /// and `problems`, a sentence for each of the last three that applies.
  Json report;
};

/// Cuts `waveform`, f32 [tracks, length], to `samples`, or pads it with silence, and silences what is not finite.
Sound finish_sound(const Tensor& waveform, int64_t samples, int64_t sample_rate);

/// From the denoiser's latents to frames and samples. The video decoder's weights stay on the device between clips.
class ClipDecoder {
 public:
  /// Checks both decoders from their headers.
  ClipDecoder(const PipelineFiles& files, const Options& options);

  const Options& options() const { return options_; }
  h3_vae::VideoVae& video_vae() { return video_vae_; }
  const h3_vae::VideoVae& video_vae() const { return video_vae_; }
  const h3_vae::AudioVae& audio_vae() const { return audio_vae_; }
  h3_vae::VideoSize size_of(const h3::LatentSize& size) const;

  /// Throws unless these VAEs can decode `latents`, which `what` names.
  void check(const h3::Latents& latents, std::string_view what) const;
  /// Bounds on the device memory for a clip: when there is plenty, and at the least.
  int64_t bytes(const h3::LatentSize& size) const;
  int64_t least_bytes(const h3::LatentSize& size) const;

  /// Both tracks as the VAE gives them, f32 [2, samples]: up to 9 ms longer or shorter than the frames.
  Tensor waveform(const h3::Latents& latents, const Progress& progress = {}) const;
  /// That, made exactly as long as the frames.
  Sound sound(const h3::Latents& latents, const Progress& progress = {}) const;
  /// The same, which `is_aside` on a thread while the frames are decoded, or else reports and is ready on return.
  std::shared_future<Sound> start_sound(const h3::Latents& latents, bool is_aside, const Progress& progress) const;
  void frames(const h3::Latents& latents, const h3_vae::FrameSink& sink, const h3_vae::VideoDecodeOptions& how);

  /// A bound on the device memory that is held between calls.
  int64_t bytes_held() const { return bytes_held_; }
  /// Gives back all device memory.
  void release();

 private:
  Options options_;
  h3_vae::VideoVae video_vae_;
  h3_vae::AudioVae audio_vae_;
  std::unique_ptr<Context> ctx_;
  std::unique_ptr<h3_vae::VideoDecoder> decoder_;
  int64_t bytes_held_ = 0;
};

/// [1, channels, 2, steps], as the denoiser has audio, to [2, channels, steps], as the VAE does; and back.
Tensor tracks_first(const Tensor& audio);
Tensor channels_first(const Tensor& tracks);

}  // namespace halfbyte::jobs
