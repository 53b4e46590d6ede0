// Pictures, clips and sounds on the host, as the pipeline takes them.
#pragma once

#include <span>

#include "models/h3/packing.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

constexpr int64_t kFramesPerSecond = 24;
/// The text encoder sees two frames a second of a clip, and needs two.
constexpr int64_t kFramesBetweenSeen = kFramesPerSecond / 2;

/// Either may be absent. One frame is a picture.
struct Media {
  Tensor frames{};  ///< u8 [count, height, width, 3]
  Tensor sound{};   ///< f32 [1 or 2, samples] at the audio VAE's rate

  explicit operator bool() const { return frames || sound; }
  /// As a reference.
  h3::ConditionKind kind() const;
};

/// A copy of at most the first `frames` and `samples`, in stereo. Throws, naming it `what`, for other shapes or types.
Media checked_copy(const Media& media, int64_t frames, int64_t samples, std::string_view what);

/// Throws unless H3 takes references of these kinds together.
void check_references(std::span<const h3::ConditionKind> kinds);

/// torchaudio's default filter, on which H3 was conditioned: a sinc of six lobes a side under a Hann window.
/// sound: f32 [tracks, samples]
Tensor resample(const Tensor& sound, int64_t from_rate, int64_t to_rate);

/// Of the bytes of a contiguous tensor.
size_t hash_of(const Tensor& tensor);

}  // namespace halfbyte::jobs
