#pragma once

#include <string_view>
#include <vector>

#include "runtime/diffusion/schedule.h"

namespace halfbyte::runtime {

using models::LatentRows;

enum class Sampler : uint8_t { euler, res_multistep };
inline constexpr auto kSamplers = {Sampler::euler, Sampler::res_multistep};

std::string_view name_of(Sampler sampler);
Sampler parse_sampler(std::string_view text);
/// diffusers pairs Euler with `linspace`, and ComfyUI `res_multistep` with `simple`.
Schedule default_schedule(Sampler sampler);

/// Takes both streams from noise to clean, given the velocity (clean - noise) at each step. All is on the host.
///
/// Euler steps each stream on its own sigma. `res_multistep` is a second-order exponential integrator on the video's
/// sigma, to which it carries the audio by the factor sigma_video / sigma_audio; its first and last steps are Euler's.
class Trajectory {
 public:
  Trajectory(Sampler sampler, std::vector<Sigmas> sigmas, const Shifts& shifts, const LatentRows& noise);

  /// Each stream's own latent at the sigma reached.
  LatentRows rows() const { return {video_.rows, audio_.rows}; }
  /// The clean latents that the last velocity pointed to.
  LatentRows estimate() const { return {video_.last_clean, audio_.last_clean}; }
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
  std::vector<Sigmas> sigmas_;
  Shifts shifts_;
  size_t step_ = 0;
  Stream video_;
  Stream audio_;
};

struct SamplerRun {
  Sampler sampler;
  Shifts shifts;
  std::vector<Sigmas> sigmas;  ///< of each step, and where the last one ends
  models::BlockCache* cache = nullptr;
  /// Gets each step's number, and the trajectory after it.
  std::function<void(int64_t, const Trajectory&)> after_step{};
};

/// Takes `noise` through all steps; it and the result are on the host. Throws if a velocity is not finite.
LatentRows denoise(Context& ctx, models::DiffusionModel& model, const SamplerRun& run, const LatentRows& noise,
                   const nn::Probe& probe = {});

}  // namespace halfbyte::runtime
