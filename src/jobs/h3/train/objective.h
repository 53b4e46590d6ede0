// Flow matching, in the form that keeps a guidance-distilled model's guidance.
#pragma once

#include "core/random.h"
#include "models/h3/latents.h"
#include "models/h3/schedule.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

/// A clip at one level of noise: x = (1 - sigma) clean + sigma noise, in each stream.
struct NoisedClip {
  models::LatentRows noisy;
  models::LatentRows velocity;  ///< clean - noise
};

NoisedClip add_noise(const h3::Latents& clean, const models::Sigmas& sigmas, const Random& random);

/// u + scale (velocity - u), for the model's own prediction u under a blank prompt.
models::LatentRows guided_target(const models::LatentRows& velocity, const models::LatentRows& unprompted,
                                 double scale);

struct FlowLoss {
  double video;
  double audio;  ///< times its weight
  models::LatentRows gradient;
};

/// Each stream's mean squared error. The gradient is that of `share` times their sum.
FlowLoss flow_loss(const models::LatentRows& prediction, const models::LatentRows& target, double audio_weight,
                   double share);

}  // namespace halfbyte::jobs
