// Sampling that starts from an existing clip, and may keep some of it.
#pragma once

#include <vector>

#include "models/h3/denoiser.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

struct Source {
  h3::Latents latents{};  ///< of the target's size; absent for a run from noise alone
  /// For each row of `to_rows`, whether it stays as it is. Empty if none does.
  std::vector<bool> keeps_video{};
  std::vector<bool> keeps_audio{};

  explicit operator bool() const { return static_cast<bool>(latents.video); }
};

/// The denoiser, with the source's kept rows given to it as conditions are: clean, and at their timestep.
class SourcedDenoiser final : public models::DiffusionModel {
 public:
  /// All three outlive it.
  SourcedDenoiser(h3::Denoiser& denoiser, const Source& source, const models::LatentRows& noise);

  /// The source under as much of the noise as `sigmas` say, or the noise alone.
  models::LatentRows start(const models::Sigmas& sigmas) const;
  /// A copy of host `rows`, with the kept ones restored.
  models::LatentRows restored(const models::LatentRows& rows) const { return with_kept(rows, clean_); }

  void prepare(std::span<const models::Sigmas> coming) override;
  models::LatentRows velocity(const models::LatentRows& noisy, const models::DiffusionCall& call,
                              const nn::Probe& probe) override;

 private:
  bool keeps_any() const { return !source_.keeps_video.empty() || !source_.keeps_audio.empty(); }
  models::LatentRows with_kept(const models::LatentRows& rows, const models::LatentRows& kept) const;

  h3::Denoiser& denoiser_;
  const Source& source_;
  const models::LatentRows& noise_;
  models::LatentRows clean_;
  models::LatentRows shown_;
};

}  // namespace halfbyte::jobs
