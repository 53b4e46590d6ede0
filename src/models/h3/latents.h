// The two streams, as the VAEs see them and as the transformer does. All tensors here are f32 on the host.
#pragma once

#include <string_view>

#include "core/tensor.h"
#include "models/h3/config.h"
#include "models/h3/schedule.h"

namespace halfbyte::models::h3 {

/// A condition may lack either stream.
struct Latents {
  Tensor video{};  ///< [1, channels, frames, height, width]
  Tensor audio{};  ///< [1, channels, 2 sides, steps]
};

/// In latent frames, pixels and steps. An absent stream has zeros.
struct LatentSize {
  int64_t frames = 0;
  int64_t height = 0;
  int64_t width = 0;
  int64_t audio_steps = 0;

  int64_t video_rows() const { return frames * (height / kPatch) * (width / kPatch); }
  int64_t audio_rows() const { return 2 * audio_steps; }
  Shape video_shape(int64_t channels) const { return {1, channels, frames, height, width}; }
  Shape audio_shape(int64_t channels) const { return {1, channels, 2, audio_steps}; }
};

// The video VAE turns 5 frames into 2 latent frames, and each further 17 into 5.
constexpr int64_t kFirstFrames = 5;
constexpr int64_t kChunkFrames = 17;
constexpr int64_t kChunkLatents = 5;
constexpr double kAudioStepsPerFrame = 40.0 / 24;

/// Of the released video VAE, along each side.
constexpr int64_t kPixelsPerLatent = 16;

/// The next frame count that the video VAE can give: 5, 22, 39, ...
int64_t align_frames(int64_t frames);
/// The last such count that is at most `frames`, or 1.
int64_t whole_frames(int64_t frames);
/// The frames that the first `latent_frames` stand for. One in five holds a single frame, the others four.
int64_t frames_in(int64_t latent_frames);
/// The latents of a clip in pixels and frames. Throws, with the nearest valid sizes, for a size off the grid.
LatentSize latent_size(int64_t width, int64_t height, int64_t frames, int64_t pixels_per_latent = kPixelsPerLatent);

LatentSize size_of(const Latents& latents);
/// Throws unless each stream that is present suits the model and is finite. `what` names the latents.
void check_latents(const Latents& latents, const Config& config, std::string_view what);
bool is_finite(const Tensor& values);

/// video: [frames * height / 2 * width / 2, channels * 4]   audio: [2 * steps, channels]
LatentRows to_rows(const Latents& latents);
Latents from_rows(const LatentRows& rows, const LatentSize& size);

}  // namespace halfbyte::models::h3
