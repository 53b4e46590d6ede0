#include "jobs/language/token_sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::jobs {
namespace {

constexpr double kLargestPenalty = 1000;

/// Between a float's bits and an integer that sorts as the float does. It is its own inverse.
int32_t sortable(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

}  // namespace

void require_finite_logits(bool are_finite) {
  require(are_finite, "the model gave logits that are not finite; `halfbyte inspect --verify` tells whether its ",
          "weights are damaged");
}

// On integers, because the compiler will not vectorise a maximum of floats.
float largest_logit(std::span<const float> logits) {
  int32_t largest = INT32_MIN;
  int32_t largest_size = 0;
  for (const float logit : logits) {
    const auto bits = static_cast<int32_t>(to_bits(logit));
    largest = std::max(largest, sortable(bits));
    largest_size = std::max(largest_size, bits & INT32_MAX);
  }
  require_finite_logits(std::isfinite(from_bits(largest_size)));
  return from_bits(sortable(largest));
}

TokenSampler::TokenSampler(const SamplerSettings& sampling) : sampling_(sampling), random_(sampling.seed) {
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature), "the temperature must be 0 or more, not ",
          sampling.temperature);
  require(sampling.top_k >= 0, "top-k must be 0 (no limit) or more, not ", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top-p must be 0 to 1, not ", sampling.top_p);
  require(sampling.repetition_penalty >= 1 / kLargestPenalty && sampling.repetition_penalty <= kLargestPenalty,
          "the repetition penalty must be ", 1 / kLargestPenalty, " to ", kLargestPenalty, ", where 1 is none, not ",
          sampling.repetition_penalty);
}

void TokenSampler::remember(std::span<const int32_t> ids) {
  if (sampling_.repetition_penalty != 1) seen_.insert(ids.begin(), ids.end());
}

std::span<const float> TokenSampler::penalise(std::span<const float> logits) {
  if (seen_.empty()) return logits;
  const auto penalty = static_cast<float>(sampling_.repetition_penalty);
  penalised_.assign(logits.begin(), logits.end());
  for (const int32_t id : seen_) penalised_[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  return penalised_;
}

int32_t TokenSampler::pick(std::span<const float> logits, int64_t position) {
  logits = penalise(logits);
  const float largest = largest_logit(logits);
  if (sampling_.temperature == 0) {
    return static_cast<int32_t>(std::find(logits.begin(), logits.end(), largest) - logits.begin());
  }
  keep_top_k(logits);
  double total = weigh(largest);
  if (sampling_.top_p < 1) total = keep_top_p(total);

  const double draw = random_.uniform(static_cast<uint64_t>(position)) * total;
  double sum = 0;
  for (const Candidate& candidate : candidates_) {
    sum += candidate.weight;
    if (draw < sum) return candidate.id;
  }
  return candidates_.back().id;
}

void TokenSampler::keep_top_k(std::span<const float> logits) {
  const size_t count = sampling_.top_k == 0 ? logits.size() : std::min<size_t>(sampling_.top_k, logits.size());
  candidates_.resize(count);
  for (size_t id = 0; id < count; ++id) candidates_[id] = {logits[id], static_cast<int32_t>(id)};
  if (count == logits.size()) return;
  // A heap with the worst candidate in front: nearly every token costs one comparison.
  std::make_heap(candidates_.begin(), candidates_.end());
  for (size_t id = count; id < logits.size(); ++id) {
    if (logits[id] <= candidates_.front().weight) continue;
    std::pop_heap(candidates_.begin(), candidates_.end());
    candidates_.back() = {logits[id], static_cast<int32_t>(id)};
    std::push_heap(candidates_.begin(), candidates_.end());
  }
  std::sort(candidates_.begin(), candidates_.end());
}

double TokenSampler::weigh(float largest) {
  constexpr double kUnderflow = -80;
  const double sharpness = 1 / std::max(sampling_.temperature, 1e-300);
  double total = 0;
  for (Candidate& candidate : candidates_) {
    const double exponent = (candidate.weight - largest) * sharpness;
    candidate.weight = exponent < kUnderflow ? 0 : std::exp(static_cast<float>(exponent));
    total += candidate.weight;
  }
  return total;
}

// The tokens kept are usually a handful, so they are sorted band by band of weight until there are enough.
double TokenSampler::keep_top_p(double total) {
  constexpr float kBand = 1.0F / 16;
  double kept = 0;
  auto next = candidates_.begin();
  for (float floor = kBand; next != candidates_.end(); floor *= kBand) {
    const auto band_end =
        std::partition(next, candidates_.end(), [&](const Candidate& c) { return c.weight >= floor; });
    std::sort(next, band_end);
    while (next != band_end) {
      kept += next++->weight;
      if (kept < sampling_.top_p * total) continue;
      candidates_.erase(next, candidates_.end());
      return kept;
    }
  }
  return kept;
}

}  // namespace halfbyte::jobs
