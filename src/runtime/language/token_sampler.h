#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/random.h"
#include "kernels/sampling.h"

namespace halfbyte::runtime {

/// Throws for any fault, since the token would mean nothing.
void require_no_fault(ChosenToken::Fault fault);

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

/// A draw depends on the seed, the position and the logits alone.
class TokenSampler {
 public:
  /// Throws if a setting is out of range.
  explicit TokenSampler(const SamplerSettings& sampling);

  /// How `ops::choose_tokens` picks the token for `position`, unless that `needs_host`.
  SamplingRow row(int64_t position) const;
  bool needs_host() const;
  /// The same choice on the host, with every setting. `edit` changes a copy of the logits first, and bans a token with
  /// minus infinity.
  int32_t pick(std::span<const float> logits, int64_t position,
               const std::function<void(std::span<float>)>& edit = {}) const;

 private:
  bool is_greedy() const;

  SamplerSettings sampling_;
  Random random_;
};

}  // namespace halfbyte::runtime
