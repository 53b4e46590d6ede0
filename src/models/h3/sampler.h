#pragma once

#include <string_view>
#include <vector>

#include "models/h3/latents.h"
#include "models/h3/schedule.h"

namespace halfbyte::models::h3 {

enum class Sampler : uint8_t { euler, res_multistep };

std::string_view name_of(Sampler sampler);
Sampler parse_sampler(std::string_view text);
/// The schedule that the sampler's usual runtime pairs it with.
Schedule usual_schedule(Sampler sampler);

/// Takes both streams from noise to clean, given the velocity (clean - noise) at each level.
///
/// Euler steps each stream on its own sigma. `res_multistep` is a second-order exponential integrator on the video's
/// sigma, to which it carries the audio by the factor sigma_video / sigma_audio; its first and last steps are Euler's.
class Trajectory {
 public:
  Trajectory(Sampler sampler, std::vector<Sigmas> levels, const Shifts& shifts, const LatentRows& noise);

  /// Each stream's own latent at the level reached.
  LatentRows rows() const { return {video_.rows, audio_.rows}; }
  void advance(const LatentRows& velocity);

 private:
  struct Stream {
    Tensor rows;
    Tensor last_clean;  ///< the estimate of the step before
  };
  /// next = latent * rows + clean * (rows + sigma * velocity) + last_clean * (that of the step before)
  struct Mix {
    double latent;
    double clean;
    double last_clean;
  };

  Mix second_order_mix() const;
  Mix carried_to_audio(const Mix& mix) const;
  static void apply(const Mix& mix, double sigma, const Tensor& velocity, Stream& stream);

  Sampler sampler_;
  std::vector<Sigmas> levels_;
  Shifts shifts_;
  size_t step_ = 0;
  Stream video_;
  Stream audio_;
};

}  // namespace halfbyte::models::h3
