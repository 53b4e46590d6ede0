// The denoiser for a caller that packs the tokens and runs the sampler itself.
#pragma once

#include <array>
#include <map>
#include <tuple>

#include "jobs/h3/sample/sample.h"

namespace halfbyte::jobs {

/// Model calls at any sigma under one conditioning. The first runs the guard, as `sample` does.
class DenoiserCall {
 public:
  /// (start, stop, the name of an `h3::Role`)
  using Segments = std::vector<std::tuple<int64_t, int64_t, std::string>>;
  /// The caller's `cudaStream_t`. Without one, work is ordered with the default stream. The CPU ignores it.
  using CallerStream = std::optional<uintptr_t>;

  /// All but the latents. Tensors are f32 or bf16, on the host or the model's device.
  struct Step {
    double sigma = 1;                    ///< the video's
    Tensor timesteps{};                  ///< absent, or `DiffusionCall::row_timesteps`
    std::optional<double> next_sigma{};  ///< for PDD
    int64_t index = 0;                   ///< for Sol's recipe
    CallerStream stream{};
    std::map<int64_t, Tensor> additions{};  ///< [rows, hidden] to add to the output of each of these blocks
    h3::BlockWrapper wrap_block{};          ///< its own work goes on `stream`; an addition comes after it
    Progress on_block{};
    /// The caller's own `h3::CallExtras::adaln`, both or neither. The first is [blocks * 3 * timesteps, 6 * hidden].
    Tensor block_adaln{};
    Tensor final_adaln{};
  };

  /// `request` gives the text, the shifts and the attention. `latent_shape` is the target video's frames, height and
  /// width. `conditions` are as `h3::Conditioning`'s, or absent if the calls hold them. Loads the model.
  DenoiserCall(ResidentDenoiser& resident, SampleRequest request, const Tensor& position_ids, const Segments& segments,
               const std::array<int64_t, 3>& latent_shape, const std::optional<std::vector<Tensor>>& conditions,
               CallerStream stream = {});

  /// Computes AdaLN ahead for these sigmas of the video, and for `timesteps`.
  void prepare(const std::vector<double>& sigmas, const std::vector<float>& timesteps);
  /// clean - noise of both streams, in f32 on the device of `video`. Neither passes through the host on a GPU.
  std::pair<Tensor, Tensor> operator()(const Tensor& video, const Tensor& audio, const Step& step);
  /// `rows`, `attention`, `sparse`, `resident_blocks`, the `notes` on those, and the stages `guarded` so far.
  Json report() const;

 private:
  /// Throws if the LoRAs have changed. Then sees to the weights and the workspace, which may have been released.
  void begin();
  MemoryPlan plan(const h3::Packing& packing) const;
  void reserve(const MemoryPlan& plan);
  h3::CallExtras extras_of(const Step& step, const gpu::Stream& caller);
  /// A copy that does not keep the workspace alive.
  Tensor hand_over(const Tensor& result, Device device);

  ResidentDenoiser& resident_;
  std::vector<h3::ActiveAdapter> adapters_;
  Tensor text_;
  Sampling sampling_;
  int64_t work_bytes_ = 0;
  std::unique_ptr<h3::Denoiser> denoiser_;
  std::unique_ptr<Audit> guard_;
  std::shared_ptr<Arena> results_;
};

}  // namespace halfbyte::jobs
