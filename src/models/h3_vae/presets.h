// H3's two VAEs with random weights, whose frames and samples are finite and vary. Each is a single ComfyUI file with
// its latent statistics inside, so it takes a config only if its sizes are not the released ones.
#pragma once

#include "models/family.h"
#include "models/h3_vae/audio_config.h"
#include "models/h3_vae/video_config.h"

namespace halfbyte::models::h3_vae {

/// A few megabytes each, with the real ratios, latent channels and head size. Their tensors show all of their sizes,
/// so they too load without a config.
VideoConfig tiny_video_vae();
AudioConfig tiny_audio_vae();

/// Everything is dense, in f16 for video and f32 for audio, whatever format `synth` is asked for.
SynthModel describe_video_vae(const VideoConfig& config);
SynthModel describe_audio_vae(const AudioConfig& config);

}  // namespace halfbyte::models::h3_vae
