// Clips and captions, encoded for training. Each encoder has the device to itself, and leaves nothing on it.
#pragma once

#include <string>
#include <vector>

#include "jobs/train/trainer.h"
#include "jobs/video/parts.h"
#include "jobs/video/prompts.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {

class ClipEncoder {
 public:
  /// Checks both VAEs from their headers, and that they give the latents of `denoiser`.
  ClipEncoder(const PipelineFiles& files, ResidentDenoiser& denoiser);

  int64_t sample_rate() const { return audio_.config().sample_rate; }

  /// Writes one clip's latents to `path`. The video's are a draw from the posterior that the first frame decides.
  ///   frames: u8 [1 or 17n + 5, height, width, 3]   sound: f32 [2, samples], cut or padded to fit; absent for none
  void encode(const Tensor& frames, const Tensor& sound, const std::string& path, const Progress& progress = {});

 private:
  Context ctx_;
  models::h3_vae::VideoVae video_;
  models::h3_vae::AudioVae audio_;
  models::h3_vae::VideoEncoder encoder_;
};

/// The example, without its name and text, that `ClipEncoder` wrote. Its latents stay in the file.
Example read_example(const std::string& path);

/// The text encoder's rows for each caption, from the folder `cache` where it has them, and stored there otherwise.
std::vector<Tensor> encode_captions(const PipelineFiles& files, ResidentDenoiser& denoiser, const std::string& cache,
                                    const std::vector<std::string>& captions, const Tokenize& tokenize,
                                    const Progress& progress = {});

}  // namespace halfbyte::jobs
