// H3's audio VAE: a DAC encoder and a BigVGAN decoder, for one track at a time. It runs in f32 whatever the context's
// dtype. Latents here are normalised, as the denoiser has them, and all arguments and results are on the host.
#pragma once

#include "core/progress.h"
#include "io/checkpoint.h"
#include "models/h3_vae/audio_config.h"
#include "nn/probe.h"

namespace halfbyte::models::h3_vae {

/// True for the keys of an H3 audio VAE in any layout.
bool is_audio_vae(const io::Checkpoint& checkpoint);

/// A checkpoint and what its headers and configs say. Each weight is used once a call, so it passes through the
/// context's arena and none stays on the device.
class AudioVae {
 public:
  /// Throws for another model, a wrong config or missing latent statistics.
  explicit AudioVae(io::Checkpoint checkpoint);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  const AudioConfig& config() const { return config_; }

  /// These read only headers, and throw, naming it, for a tensor that is missing, misshapen or unknown.
  void check_decoder() const;
  void check_encoder() const;

  /// Bounds on the device memory for two tracks of `latent_frames`, weights included.
  int64_t decoder_bytes(int64_t latent_frames) const;
  int64_t encoder_bytes(int64_t latent_frames) const;

  /// f32 [tracks, hop * T], clamped to [-1, 1]; NaN stays NaN.  latents: [tracks, channels, T] of any float type
  /// The probe sees "conv_pre", "up.N", "act.N" and "stage.N" as [tracks * length, width].
  Tensor decode(Context& ctx, const Tensor& latents, const Progress& progress = {}, const nn::Probe& probe = {}) const;

  /// The mean: f32 [tracks, channels, ceil(samples / hop)].  waveform: [tracks, samples] of any float type
  /// The probe sees "trunk" and "pre_block" as [tracks * T, width].
  Tensor encode(Context& ctx, const Tensor& waveform, const Progress& progress = {}, const nn::Probe& probe = {}) const;

 private:
  io::Checkpoint checkpoint_;
  AudioConfig config_;
};

}  // namespace halfbyte::models::h3_vae
