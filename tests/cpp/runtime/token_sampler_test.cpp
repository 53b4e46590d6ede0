#include "runtime/language/token_sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/support.h"

namespace halfbyte::runtime {
namespace {

/// Checks how often each token is drawn from `probabilities` against `weights`, which need not sum to 1.
void expect_frequencies(const SamplerSettings& sampling, const std::vector<double>& probabilities,
                        const std::vector<double>& weights) {
  constexpr int kDraws = 20000;
  std::vector<float> logits;
  for (const double probability : probabilities) logits.push_back(static_cast<float>(std::log(probability) + 7));
  TokenSampler sampler(sampling);
  std::vector<double> counts(logits.size());
  for (int position = 0; position < kDraws; ++position) ++counts.at(sampler.pick(logits, position));

  double total = 0;
  for (const double weight : weights) total += weight;
  for (size_t id = 0; id < weights.size(); ++id) {
    const double share = weights[id] / total;
    // Four standard deviations of a binomial count; none at all for a token that is cut.
    EXPECT_LE(std::abs(counts[id] - kDraws * share), 4 * std::sqrt(kDraws * share * (1 - share))) << "token " << id;
  }
}

const std::vector<double> kFive{0.1, 0.4, 0.05, 0.3, 0.15};

TEST(TokenSampler, DrawsFromTheSoftmaxAtItsTemperature) {
  expect_frequencies({.temperature = 1}, kFive, kFive);
  expect_frequencies({.temperature = 0.5}, kFive, {0.01, 0.16, 0.0025, 0.09, 0.0225});
  expect_frequencies({.temperature = 1e-320}, kFive, {0, 1, 0, 0, 0});
}

TEST(TokenSampler, TopKKeepsTheLikeliest) {
  expect_frequencies({.temperature = 1, .top_k = 3}, kFive, {0, 0.4, 0, 0.3, 0.15});
  expect_frequencies({.temperature = 1, .top_k = 9}, kFive, kFive);
}

TEST(TokenSampler, TopPKeepsTheFewestThatReachIt) {
  expect_frequencies({.temperature = 1, .top_p = 0.71}, kFive, {0, 0.4, 0, 0.3, 0.15});
  expect_frequencies({.temperature = 1, .top_p = 0.69}, kFive, {0, 0.4, 0, 0.3, 0});
  expect_frequencies({.temperature = 1, .top_p = 0}, kFive, {0, 1, 0, 0, 0});
  expect_frequencies({.temperature = 1, .top_p = 0.9965}, {0.002, 0.97, 0.001, 0.024, 0.003},
                     {0, 0.97, 0, 0.024, 0.003});
}

TEST(TokenSampler, TopPIsAShareOfWhatTopKLeaves) {
  expect_frequencies({.temperature = 1, .top_k = 3, .top_p = 0.8}, kFive, {0, 0.4, 0, 0.3, 0});
}

TEST(TokenSampler, GreedyTakesTheFirstOfTheLargestWhateverTheirSign) {
  for (const float mean : {-50.0F, 0.0F, 50.0F}) {
    std::vector<float> logits = test::random_normal({1003}, DType::f32, 0, mean).floats();
    const auto best = std::max_element(logits.begin(), logits.end());
    logits.back() = *best;
    EXPECT_EQ(TokenSampler({}).pick(logits, 0), best - logits.begin());
    EXPECT_EQ(TokenSampler({.temperature = 5, .top_k = 1}).pick(logits, 0), best - logits.begin());
  }
}

TEST(TokenSampler, RefusesLogitsThatAreNotFinite) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), -Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    EXPECT_TRUE(test::fails_with([&] { TokenSampler({}).pick(std::vector{1.0F, bad, 2.0F}, 0); }, {"not finite"}));
  }
}

}  // namespace
}  // namespace halfbyte::runtime
