#include "runtime/language/token_sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::runtime {
namespace {

constexpr int64_t kTopHCandidates = 100;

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
}

int32_t TokenSampler::pick(std::span<const float> logits, int64_t position,
                           const std::function<void(std::span<float>)>& edit) {
  float largest = largest_logit(logits);
  if (edit) {
    edited_.assign(logits.begin(), logits.end());
    edit(edited_);
    logits = edited_;
    largest = std::ranges::max(logits);
    require(std::isfinite(largest), "the rules of the generation config leave no token to choose");
  }
  if (sampling_.temperature == 0) {
    return static_cast<int32_t>(std::find(logits.begin(), logits.end(), largest) - logits.begin());
  }
  keep_top_k(logits, sampling_.top_h > 0 ? kTopHCandidates : sampling_.top_k);
  double total = weigh(largest);
  if (sampling_.top_h > 0) total = keep_top_h(total);
  if (sampling_.top_p < 1) total = keep_top_p(total);
  if (sampling_.min_p > 0) total = keep_from(sampling_.min_p);  // the most likely weighs 1
  if (sampling_.typical_p < 1) total = keep_typical(total);
  if (sampling_.epsilon_cutoff > 0) total = keep_from(sampling_.epsilon_cutoff * total);
  if (const double eta = sampling_.eta_cutoff; eta > 0)
    total = keep_from(std::min(eta, std::sqrt(eta) * std::exp(-entropy(total))) * total);

  const double draw = random_.uniform(static_cast<uint64_t>(position)) * total;
  double sum = 0;
  for (const Candidate& candidate : candidates_) {
    sum += candidate.weight;
    if (draw < sum) return candidate.id;
  }
  return std::min_element(candidates_.begin(), candidates_.end())->id;
}

void TokenSampler::keep_top_k(std::span<const float> logits, int64_t top_k) {
  const size_t count = top_k == 0 ? logits.size() : std::min<size_t>(top_k, logits.size());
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
  // As in transformers, a tie for the last place keeps all. One alone means greedy, and so the lowest id.
  const Candidate last = candidates_.back();
  if (count == 1 || std::isinf(last.weight)) return;
  for (auto id = static_cast<size_t>(last.id) + 1; id < logits.size(); ++id) {
    if (logits[id] == last.weight) candidates_.push_back({last.weight, static_cast<int32_t>(id)});
  }
}

double TokenSampler::entropy(double total) const {
  double sum = 0;
  for (const Candidate& candidate : candidates_) {
    if (candidate.weight > 0) sum -= candidate.weight / total * std::log(candidate.weight / total);
  }
  return sum;
}

/// The most likely always stays.
double TokenSampler::keep_from(double least_weight) {
  least_weight = std::min<double>(least_weight, std::min_element(candidates_.begin(), candidates_.end())->weight);
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < least_weight; });
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

// Top-k follows, and both keep the most likely.
double TokenSampler::keep_top_h(double total) {
  std::sort(candidates_.begin(), candidates_.end());
  const double allowed = sampling_.top_h * entropy(total);
  const int64_t most = sampling_.top_k == 0 ? kTopHCandidates : sampling_.top_k;
  int64_t count = 0;
  for (double sum = 0; count < std::min(most, std::ssize(candidates_)) && candidates_[count].weight > 0; ++count) {
    sum -= candidates_[count].weight / total * std::log(candidates_[count].weight / total);
    if (sum > allowed) break;
  }
  candidates_.resize(std::max<int64_t>(count, 1));
  return keep_from(0);
}

double TokenSampler::keep_typical(double total) {
  std::erase_if(candidates_, [](const Candidate& candidate) { return candidate.weight == 0; });
  // |-log p - H| grows with the ratio between a weight and this one.
  const double typical = total * std::exp(-entropy(total));
  const auto distance = [&](const Candidate& c) { return std::max(c.weight / typical, typical / c.weight); };
  std::ranges::stable_sort(candidates_, {}, distance);
  auto last = candidates_.begin();
  for (double mass = last->weight; mass < sampling_.typical_p * total && last + 1 != candidates_.end();)
    mass += (++last)->weight;
  candidates_.erase(std::ranges::upper_bound(candidates_, distance(*last), {}, distance), candidates_.end());
  return keep_from(0);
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

}  // namespace halfbyte::runtime
