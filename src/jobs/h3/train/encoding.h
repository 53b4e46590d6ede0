// Clips and captions, encoded for training. Each encoder has the device to itself, and leaves nothing on it.
#pragma once

#include <map>
#include <string>

#include "jobs/h3/train/trainer.h"
#include "jobs/h3/video/parts.h"
#include "jobs/h3/video/prompts.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {

class ClipEncoder {
 public:
  /// Checks both encoders from their headers. `files` are from `find_parts`.
  ClipEncoder(const PipelineFiles& files, ResidentDenoiser& denoiser);

  int64_t sample_rate() const { return audio_.config().sample_rate; }

  /// Writes one clip's latents to `path`. The video's are a draw from the posterior that the first frame decides.
  ///   frames: u8 [1 or 17n + 5, height, width, 3]   sound: f32 [2, samples], cut or padded to fit; absent for none
  void encode(const Tensor& frames, const Tensor& sound, const std::string& path, const Progress& progress = {});

 private:
  Tensor encode_sound(const Tensor& sound, int64_t frames, const Progress& progress);

  Context ctx_;
  models::h3_vae::VideoVae video_;
  models::h3_vae::AudioVae audio_;
  models::h3_vae::VideoEncoder encoder_;
  std::map<int64_t, Tensor> silences_;  ///< the latents of no sound, by the number of frames
};

/// Writes the text encoder's rows for each caption to its file. `captions` maps paths to texts.
void encode_captions(const PipelineFiles& files, ResidentDenoiser& denoiser,
                     const std::map<std::string, std::string>& captions, const Tokenize& tokenize,
                     const Progress& progress = {});

/// Whether `ClipEncoder` or `encode_captions` has left a whole file at `path`.
bool is_encoded(const std::string& path);

/// What they wrote. The tensors are views of the two files.
Encoded read_encoded(const std::string& clip_path, const std::string& caption_path);
Tensor read_caption(const std::string& path);

}  // namespace halfbyte::jobs
