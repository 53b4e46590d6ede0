// H3's two VAEs with random weights, whose frames and samples are finite and vary. Each is a single ComfyUI file with
// its latent statistics inside, so it takes a config only if its sizes are not the released ones.
#pragma once

#include "jobs/synth/synth.h"
#include "models/h3_vae/audio_config.h"
#include "models/h3_vae/video_config.h"

namespace halfbyte::jobs {

/// A few megabytes each, with the real ratios, latent channels and head size. Their tensors show all of their sizes,
/// so they too load without a config.
models::h3_vae::VideoConfig tiny_video_vae();
models::h3_vae::AudioConfig tiny_audio_vae();

/// Everything is dense, in f16 for video and f32 for audio, whatever format `synth` is asked for.
SynthInventory describe_video_vae(const models::h3_vae::VideoConfig& config);
SynthInventory describe_audio_vae(const models::h3_vae::AudioConfig& config);

}  // namespace halfbyte::jobs
