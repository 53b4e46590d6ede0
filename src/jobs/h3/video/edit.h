// A clip that is made from another: which of it stays, in the latents and again in the finished frames and samples.
#pragma once

#include <optional>

#include "jobs/h3/sample/source.h"
#include "jobs/h3/video/media.h"

namespace halfbyte::jobs {

/// Frames `begin` to `end`.
struct FrameRange {
  int64_t begin = 0;
  int64_t end = 0;
};

/// What the user asks for. With neither a mask nor a range, nothing of the source stays.
struct EditRequest {
  Media source{};         ///< on the clip's canvas. It may end where the `redone` frames begin.
  h3::Latents latents{};  ///< in its place
  Tensor mask{};          ///< u8 [1 or frames, height, width], white where the picture is made anew
  std::optional<FrameRange> redone{};
  Tensor soundtrack{};  ///< stays whole, in place of the source's sound
  /// With this, `latents` are of an earlier clip, which goes on from at least so many of its last frames.
  std::optional<int64_t> overlap{};
};

class Edit {
 public:
  /// Leaves everything to the sampler.
  Edit() = default;
  /// For a clip of `size`, with `samples_per_step` of the audio VAE. Throws if the request contradicts itself or that.
  Edit(const EditRequest& request, const h3::LatentSize& size, int64_t pixels_per_latent, int64_t samples_per_step);

  /// What the VAEs must encode for `source`, if anything.
  const Media& media() const { return media_; }
  /// `encoded` are their latents. Streams that neither they nor the request have start from `blank`, of the clip's
  /// size.
  Source source(const h3::Latents& encoded, const h3::Latents& blank) const;

  /// The frames of earlier latents that come before the sampled ones.
  int64_t earlier_frames() const;
  /// Those latents, and then `sampled`.
  h3::Latents joined(const h3::Latents& sampled) const;

  /// These undo the VAEs' round trip where the source stays. `frames` are the clip's from `first` on, and both change
  /// in place.
  void restore_frames(int64_t first, const Tensor& frames) const;
  void restore_sound(const Tensor& waveform) const;

  /// All that decides the above, for a fingerprint.
  std::vector<Tensor> contents() const;

 private:
  void take_latents(const EditRequest& request);
  void take_mask(const Tensor& mask);
  bool is_redone(int64_t frame) const { return frame >= redone_.begin && frame < redone_.end; }
  const uint8_t* mask_of(int64_t frame) const;
  std::vector<bool> kept_video() const;
  std::vector<bool> kept_audio() const;

  h3::LatentSize size_;
  int64_t pixels_per_latent_ = 0;
  int64_t samples_per_step_ = 0;
  Media media_;
  h3::Latents latents_;
  h3::Latents earlier_;
  Tensor mask_;
  FrameRange redone_;
  FrameRange redone_steps_;  ///< of the audio
};

}  // namespace halfbyte::jobs
