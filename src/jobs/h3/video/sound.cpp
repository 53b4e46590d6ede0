#include "jobs/h3/video/sound.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

/// One step of 16-bit audio.
constexpr float kAudibleSwing = 0x1p-15F;
/// A loud transient may touch full scale for a few samples without harm.
constexpr double kHarmlessClipping = 1e-3;

}  // namespace

Sound finish_sound(const Tensor& waveform, int64_t samples, int64_t sample_rate) {
  const Tensor fitted = Tensor::zeros({waveform.rows(), samples}, DType::f32);
  const int64_t kept = std::min(samples, waveform.cols());
  int64_t not_finite = 0;
  int64_t clipped = 0;
  float peak = 0;
  float swing = 0;
  for (int64_t track = 0; track < waveform.rows(); ++track) {
    float least = INFINITY;
    float most = -INFINITY;
    for (int64_t index = 0; index < kept; ++index) {
      const float value = waveform.row<float>(track)[index];
      if (!std::isfinite(value)) {
        ++not_finite;
        continue;
      }
      fitted.row<float>(track)[index] = value;
      clipped += std::abs(value) >= 1 ? 1 : 0;
      least = std::min(least, value);
      most = std::max(most, value);
    }
    peak = std::max({peak, most, -least});
    swing = std::max(swing, most - least);
  }

  const int64_t total = waveform.rows() * kept;
  const double clipped_share = static_cast<double>(clipped) / static_cast<double>(total);
  const bool is_constant = not_finite < total && swing < kAudibleSwing;
  Json::Array problems;
  if (not_finite > 0)
    problems.emplace_back(cat(not_finite, " of ", total, " audio samples are NaN or infinite, and were silenced"));
  if (is_constant) problems.emplace_back(cat("the audio is constant, at a level of ", peak, ": the clip is silent"));
  if (clipped_share > kHarmlessClipping)
    problems.emplace_back(
        cat(std::round(1000 * clipped_share) / 10, "% of the audio samples are clipped at full scale"));
  return {fitted, Json::Object{{"sample_rate", sample_rate},
                               {"samples", samples},
                               {"peak", static_cast<double>(peak)},
                               {"not_finite", not_finite},
                               {"clipped", clipped_share},
                               {"constant", is_constant},
                               {"problems", problems}}};
}

}  // namespace halfbyte::jobs
