#include "runtime/language/token_sampler.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::runtime {
namespace {

using kernels::Candidate;
using Candidates = std::vector<Candidate>;

constexpr int32_t kTopHCandidates = 100;
/// So that 1 / temperature is a normal float.
constexpr double kWidestTemperature = 1e30;

double total_of(const Candidates& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += static_cast<double>(candidate.weight);
  return total;
}

double entropy_term(const Candidate& candidate, double total) {
  const double share = static_cast<double>(candidate.weight) / total;
  return -share * std::log(share);
}

double entropy_of(const Candidates& candidates) {
  const double total = total_of(candidates);
  double sum = 0;
  for (const Candidate& candidate : candidates) sum += entropy_term(candidate, total);
  return sum;
}

/// The most likely always stays, here and below.
void keep_from(double least_share, Candidates& candidates) {
  const auto largest = static_cast<double>(std::ranges::max(candidates, {}, &Candidate::weight).weight);
  const double least = std::min(least_share * total_of(candidates), largest);
  std::erase_if(candidates, [&](const Candidate& each) { return static_cast<double>(each.weight) < least; });
}

void ban_beyond_top_h(double top_h, float sharpness, float largest, std::span<float> logits) {
  Candidates first = kernels::keep_likeliest({.sharpness = sharpness, .top_k = kTopHCandidates}, logits, largest);
  std::ranges::stable_sort(first, std::greater<>(), &Candidate::logit);
  const double total = total_of(first), allowed = top_h * entropy_of(first);
  std::ranges::fill(logits, -INFINITY);
  for (double sum = 0; const Candidate& candidate : first) {
    sum += entropy_term(candidate, total);
    if (sum > allowed && candidate.id != first[0].id) break;
    logits[candidate.id] = candidate.logit;
  }
}

void keep_typical(double typical_p, Candidates& candidates) {
  // |-log p - H| grows with the ratio between a weight and this one.
  const double total = total_of(candidates), typical = total * std::exp(-entropy_of(candidates));
  const auto distance = [&](const Candidate& candidate) {
    const double ratio = static_cast<double>(candidate.weight) / typical;
    return std::max(ratio, 1 / ratio);
  };
  std::ranges::sort(candidates, {}, distance);
  auto last = candidates.begin();
  for (uint64_t mass = last->weight; static_cast<double>(mass) < typical_p * total && last + 1 != candidates.end();)
    mass += (++last)->weight;
  candidates.erase(std::ranges::upper_bound(candidates, distance(*last), {}, distance), candidates.end());
}

}  // namespace

void require_no_fault(ChosenToken::Fault fault) {
  require(fault != ChosenToken::Fault::not_finite,
          "the model gave logits that are not finite; `halfbyte inspect --verify` tells whether its weights are "
          "damaged");
  require(fault != ChosenToken::Fault::all_banned,
          "the logit bias or the rules of the generation config leave no token to choose");
}

TokenSampler::TokenSampler(const SamplerSettings& sampling) : sampling_(sampling), random_(sampling.seed) {
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature), "the temperature must be 0 or more, not ",
          sampling.temperature);
  require(sampling.top_k >= 0, "top-k must be 0 (no limit) or more, not ", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top-p must be 0 to 1, not ", sampling.top_p);
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min-p must be 0 to 1, not ", sampling.min_p);
}

bool TokenSampler::is_greedy() const { return sampling_.temperature < 1 / kWidestTemperature || sampling_.top_k == 1; }

bool TokenSampler::needs_host() const {
  return !is_greedy() &&
         (sampling_.top_h > 0 || sampling_.typical_p < 1 || sampling_.epsilon_cutoff > 0 || sampling_.eta_cutoff > 0);
}

SamplingRow TokenSampler::row(int64_t position) const {
  if (is_greedy()) return {};
  return {.key = random_.bits(static_cast<uint64_t>(position)),
          .sharpness = static_cast<float>(1 / std::min(sampling_.temperature, kWidestTemperature)),
          .top_k = sampling_.top_k <= INT32_MAX ? static_cast<int32_t>(sampling_.top_k) : 0,
          .top_p = static_cast<float>(sampling_.top_p),
          .min_p = static_cast<float>(sampling_.min_p)};
}

int32_t TokenSampler::pick(std::span<const float> logits, int64_t position,
                           const std::function<void(std::span<float>)>& edit) const {
  float largest = kernels::largest_if_finite(logits);
  if (std::isnan(largest)) require_no_fault(ChosenToken::Fault::not_finite);
  std::vector<float> edited(logits.begin(), logits.end());
  if (edit) {
    edit(edited);
    largest = std::ranges::max(edited);
    if (!std::isfinite(largest)) require_no_fault(ChosenToken::Fault::all_banned);
  }
  if (is_greedy()) return static_cast<int32_t>(std::ranges::find(edited, largest) - edited.begin());

  const SamplingRow settings = row(position);
  if (sampling_.top_h > 0) ban_beyond_top_h(sampling_.top_h, settings.sharpness, largest, edited);
  Candidates candidates = kernels::keep_likeliest(settings, edited, largest);
  if (sampling_.typical_p < 1) keep_typical(sampling_.typical_p, candidates);
  if (sampling_.epsilon_cutoff > 0) keep_from(sampling_.epsilon_cutoff, candidates);
  if (const double eta = sampling_.eta_cutoff; eta > 0)
    keep_from(std::min(eta, std::sqrt(eta) * std::exp(-entropy_of(candidates))), candidates);
  return kernels::draw(settings, candidates, largest);
}

}  // namespace halfbyte::runtime
