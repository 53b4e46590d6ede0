#pragma once

#include "core/json.h"
#include "core/tensor.h"

namespace halfbyte::jobs {

/// Samples that are ready for a file, and what was wrong with them.
struct Sound {
  Tensor waveform;  ///< f32 [tracks, samples], finite
  /// `sample_rate`, `samples`, `peak`, the `not_finite` count, the `clipped` share, whether every track is `constant`,
  /// and `problems`, a sentence for each of the last three that applies.
  Json report;
};

/// Cuts `waveform`, f32 [tracks, length], to `samples`, or pads it with silence, and silences what is not finite.
Sound finish_sound(const Tensor& waveform, int64_t samples, int64_t sample_rate);

}  // namespace halfbyte::jobs
