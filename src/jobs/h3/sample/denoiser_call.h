// The denoiser for a caller that packs the tokens and runs the sampler itself.
#pragma once

#include <array>
#include <tuple>

#include "jobs/h3/sample/sample.h"

namespace halfbyte::jobs {

/// Model calls at any sigma under one conditioning. The first runs the guard, as `sample` does.
class DenoiserCall {
 public:
  /// (start, stop, the name of an `h3::Role`)
  using Segments = std::vector<std::tuple<int64_t, int64_t, std::string>>;

  /// `request` gives the text, the shifts and the attention. `latent_shape` is the target video's frames, height and
  /// width, and `conditions` are as `h3::Conditioning`'s. Loads the model.
  DenoiserCall(ResidentDenoiser& resident, const SampleRequest& request, const Tensor& position_ids,
               const Segments& segments, const std::array<int64_t, 3>& latent_shape,
               const std::vector<Tensor>& conditions);

  /// Computes AdaLN ahead for these sigmas of the video.
  void prepare(const std::vector<double>& sigmas);
  /// clean - noise of both streams, in f32 on the device of `video`. On a GPU the work is only queued.
  /// `timesteps` is absent, or `DiffusionCall::row_timesteps`. PDD needs `next_sigma`, and Sol's recipe `step`.
  std::pair<Tensor, Tensor> operator()(const Tensor& video, const Tensor& audio, double sigma, const Tensor& timesteps,
                                       std::optional<double> next_sigma, int64_t step);

 private:
  /// Throws if the LoRAs have changed, and otherwise selects the device.
  void begin() const;

  ResidentDenoiser& resident_;
  std::vector<h3::ActiveAdapter> adapters_;
  runtime::Shifts shifts_;
  std::unique_ptr<h3::Denoiser> denoiser_;
  std::unique_ptr<Audit> guard_;
};

}  // namespace halfbyte::jobs
