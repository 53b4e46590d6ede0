#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "core/random.h"

namespace halfbyte::jobs {

/// Throws unless `are_finite`, since no token chosen from such logits would mean anything.
void require_finite_logits(bool are_finite);
/// The largest of `logits`, which must be finite.
float largest_logit(std::span<const float> logits);

/// A `Sampling` with nothing left open.
struct SamplerSettings {
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 0;
  double repetition_penalty = 1;
};

class TokenSampler {
 public:
  /// Throws if a setting is out of range.
  explicit TokenSampler(const SamplerSettings& sampling);

  /// True if `pick` would give the largest of the logits as they are.
  bool takes_likeliest() const { return sampling_.temperature == 0 && sampling_.repetition_penalty == 1; }
  /// The repetition penalty falls on these tokens from now on.
  void remember(std::span<const int32_t> ids);
  /// The token for `position`. The random draw depends on the seed and the position alone. Ties go to the lower id.
  int32_t pick(std::span<const float> logits, int64_t position);

 private:
  struct Candidate {
    float weight;  ///< a logit at first, then a probability times a common factor
    int32_t id;

    /// The likelier comes first.
    bool operator<(const Candidate& other) const {
      return weight != other.weight ? weight > other.weight : id < other.id;
    }
  };

  std::span<const float> penalise(std::span<const float> logits);
  void keep_top_k(std::span<const float> logits);
  /// These return the sum of the weights that they leave.
  double weigh(float largest);
  double keep_top_p(double total);

  SamplerSettings sampling_;
  Random random_;
  std::vector<Candidate> candidates_;
  std::unordered_set<int32_t> seen_;
  std::vector<float> penalised_;
};

}  // namespace halfbyte::jobs
