#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/random.h"

namespace halfbyte::runtime {

/// Throws unless `are_finite`, since no token chosen from such logits would mean anything.
void require_finite_logits(bool are_finite);
/// The largest of `logits`, which must be finite.
float largest_logit(std::span<const float> logits);

/// As transformers' logits warpers: after the temperature come top-h, top-k, top-p and then the others in this order,
/// each on the distribution that the ones before it leave.
struct SamplerSettings {
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 0;
  double top_h = 0;           ///< keeps the most likely, up to this share of the entropy of the first 100; 0 for none
  double min_p = 0;           ///< drops p < min_p max(p)
  double typical_p = 1;       ///< keeps this mass of those whose -log p is nearest the entropy H
  double epsilon_cutoff = 0;  ///< drops p < epsilon
  double eta_cutoff = 0;      ///< drops p < min(eta, sqrt(eta) exp(-H))
};

class TokenSampler {
 public:
  /// Throws if a setting is out of range.
  explicit TokenSampler(const SamplerSettings& sampling);

  /// True if `pick` would give the largest of the logits as they are.
  bool is_greedy() const { return sampling_.temperature == 0; }
  /// The token for `position`. The random draw depends on the seed and the position alone. Ties go to the lower id.
  /// `edit` changes a copy of the logits first, and bans a token with minus infinity.
  int32_t pick(std::span<const float> logits, int64_t position, const std::function<void(std::span<float>)>& edit = {});

 private:
  struct Candidate {
    float weight;  ///< a logit at first, then a probability times a common factor
    int32_t id;

    /// The likelier comes first.
    bool operator<(const Candidate& other) const {
      return weight != other.weight ? weight > other.weight : id < other.id;
    }
  };

  void keep_top_k(std::span<const float> logits, int64_t top_k);
  double entropy(double total) const;
  /// These return the sum of the weights that they leave.
  double weigh(float largest);
  double keep_top_h(double total);
  double keep_top_p(double total);
  double keep_typical(double total);
  double keep_from(double least_weight);

  SamplerSettings sampling_;
  Random random_;
  std::vector<Candidate> candidates_;
  std::vector<float> edited_;
};

}  // namespace halfbyte::runtime
