// Choosing tokens, against the definitions written out with a sort in float64.
#include "ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/random.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using Logits = std::vector<float>;
using Fault = ChosenToken::Fault;

constexpr int64_t kVocabulary = 9001;  // two whole parts of the GPU's and a ragged one

template <class Struct>
Tensor bytes_of(const std::vector<Struct>& values) {
  return Tensor::wrap(values.data(), {std::ssize(values), sizeof(Struct)}, DType::u8, Device::cpu(), nullptr).clone();
}

Logits normal_logits(int64_t count, float deviation, uint64_t seed = 0) {
  return Random(seed).normal_tensor({count}, deviation).floats();
}

std::vector<int32_t> likeliest_first(const Logits& logits) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater<>(), [&](int32_t id) { return logits[id]; });
  return ids;
}

/// The probability of each token that the row keeps.
std::map<int32_t, double> distribution(const Logits& logits, const SamplingRow& row) {
  std::vector<int32_t> ids = likeliest_first(logits);
  const auto weight = [&](int32_t id) { return std::exp((double{logits[id]} - logits[ids[0]]) * row.sharpness); };
  const auto total = [&] {
    return std::accumulate(ids.begin(), ids.end(), 0.0, [&](double sum, int32_t id) { return sum + weight(id); });
  };
  const auto keep = [&](size_t count) {
    while (count < ids.size() && logits[ids[count]] == logits[ids[count - 1]]) ++count;
    ids.resize(std::min(count, ids.size()));
  };
  if (row.top_k > 0) keep(row.top_k);
  size_t count = 1;
  for (double left = row.top_p * total() - 1; left > 0 && count < ids.size(); ++count) left -= weight(ids[count]);
  keep(count);
  while (weight(ids.back()) < row.min_p) ids.pop_back();
  std::map<int32_t, double> shares;
  for (const double sum = total(); const int32_t id : ids) shares[id] = weight(id) / sum;
  return shares;
}

/// A key under which `id` has the best score of all tokens.
uint64_t lucky_key(const Logits& logits, float sharpness, int32_t id) {
  for (uint64_t key = 0;; key += 0x9E3779B97F4A7C15ULL) {
    if (kernels::uniform_for(key, id) > 2e-5F) continue;
    const auto score = [&](int32_t token) {
      return logits[token] * sharpness - std::log(-std::log1p(-double{kernels::uniform_for(key, token)}));
    };
    int32_t beaten = 0;
    while (beaten < std::ssize(logits) && score(beaten) <= score(id)) ++beaten;
    if (beaten == std::ssize(logits)) return key;
  }
}

class SamplingOp : public BackendTest {
 protected:
  /// With one row of `logits`, all rows share it.
  static std::vector<ChosenToken> choose(Context& context, const std::vector<Logits>& logits,
                                         std::vector<SamplingRow> rows, const std::vector<LogitEdit>& edits = {},
                                         const std::vector<int32_t>& drafts = {0}) {
    const Device place = context.device();
    const int64_t count = std::ssize(rows);
    const Tensor all = Tensor::empty({count, std::ssize(logits[0])}, DType::f32);
    const Tensor edit_bytes = edits.empty() ? Tensor() : bytes_of(edits).to(place);
    for (int64_t row = 0; row < count; ++row) {
      std::ranges::copy(logits[row % logits.size()], all.row<float>(row));
      rows[row].edits = edit_bytes.data<LogitEdit>();
      rows[row].edit_count = static_cast<int32_t>(edits.size());
    }
    const TokenChoice choice{all.to(place),
                             bytes_of(rows).to(place),
                             context.empty({count, sizeof(ChosenToken)}, DType::u8),
                             context.empty({count}, DType::i32),
                             Tensor::from(drafts).to(place),
                             std::ranges::any_of(rows, [](const SamplingRow& row) { return row.sharpness > 0; })};
    ops::choose_tokens(context, choice);
    const Tensor results = context.download(choice.results), ids = context.download(choice.ids);
    for (int64_t row = 0; row < count; ++row) EXPECT_EQ(ids.data<int32_t>()[row], results.row<ChosenToken>(row)->id);
    return {results.data<ChosenToken>(), results.data<ChosenToken>() + count};
  }

  static std::vector<SamplingRow> with_keys(SamplingRow row, int64_t count) {
    std::vector<SamplingRow> rows(count, row);
    for (int64_t i = 0; i < count; ++i) rows[i].key = Random(7).bits(i);
    return rows;
  }
};

TEST_P(SamplingOp, GreedyTakesTheFirstLargestAndFlagsWhatIsNotFinite) {
  std::vector<Logits> logits(6, random_normal({kVocabulary}, DType::f32, 0, -20).floats());
  logits[0].back() = -3;
  logits[1][4100] = logits[1][17] = 5;
  logits[2][0] = -0.0F;
  logits[2][9] = 0;
  logits[3][5000] = NAN;
  logits[4][1] = -INFINITY;
  logits[5].back() = INFINITY;
  const std::vector<ChosenToken> chosen = choose(ctx(), logits, std::vector<SamplingRow>(6));
  const std::vector<ChosenToken> drawn = choose(ctx(), logits, with_keys({.sharpness = 1, .top_p = 0.5F}, 6));
  for (int row = 0; row < 6; ++row) {
    EXPECT_EQ(chosen[row].id, (std::array<int64_t, 6>{kVocabulary - 1, 17, 0, 0, 0, 0}[row]));
    EXPECT_EQ(chosen[row].fault, row < 3 ? Fault::none : Fault::not_finite) << row;
    EXPECT_EQ(drawn[row].fault, chosen[row].fault) << row;
  }
}

TEST_P(SamplingOp, DrawsFollowTheDistributionThatTheCutsLeave) {
  constexpr int64_t kDraws = 4000;
  const Logits logits = normal_logits(300, 1.5F);
  for (const SamplingRow& row : {SamplingRow{.sharpness = 1},
                                 {.sharpness = 2, .top_k = 20},
                                 {.sharpness = 0.5F, .top_p = 0.4F},
                                 {.sharpness = 1, .top_k = 40, .top_p = 0.8F},
                                 {.sharpness = 1, .top_k = 999, .min_p = 0.1F}}) {
    std::map<int32_t, double> counts;
    for (const ChosenToken& token : choose(ctx(), {logits}, with_keys(row, kDraws))) ++counts[token.id];
    // Pearson's chi-square, with the tokens that are expected under five times as one class.
    double sum = 0, classes = 0, rare_count = 0, rare_expected = 0;
    const std::map<int32_t, double> shares = distribution(logits, row);
    for (const auto& [id, count] : counts) EXPECT_TRUE(shares.contains(id)) << id << " is cut";
    for (const auto& [id, share] : shares) {
      const double expected = share * kDraws;
      if (expected >= 5) sum += std::pow(counts[id] - expected, 2) / expected, ++classes;
      if (expected < 5) rare_count += counts[id], rare_expected += expected;
    }
    if (rare_expected > 0) sum += std::pow(rare_count - rare_expected, 2) / rare_expected, ++classes;
    EXPECT_LE(sum, classes + 4 * std::sqrt(2 * classes)) << "four deviations, at " << classes << " classes";
  }
}

// A draw is the best score among the tokens that are kept. With a key under which a token at the cut scores best of
// all, it is drawn exactly if it is kept.
TEST_P(SamplingOp, TheCutFallsOnTheRightTokenOfAWideVocabulary) {
  Logits with_outlier = normal_logits(kVocabulary, 0.01F, 1), with_ties = normal_logits(kVocabulary, 1, 2);
  with_outlier[5] = -500;
  for (float& logit : with_ties) logit = std::round(logit * 8) / 8;
  for (const Logits& logits : {normal_logits(kVocabulary, 1), with_outlier, with_ties}) {
    const std::vector<int32_t> order = likeliest_first(logits);
    for (SamplingRow row : {SamplingRow{.sharpness = 1, .top_k = 20},
                            {.sharpness = 1, .top_k = 5000},
                            {.sharpness = 0.8F, .top_p = 0.9F},
                            {.sharpness = 1, .top_p = 0},
                            {.sharpness = 1, .top_k = 3000, .top_p = 0.6F}}) {
      const size_t kept = distribution(logits, row).size();
      std::vector<SamplingRow> rows;
      for (const int32_t id : {order[kept - 1], order[kept]}) {
        row.key = lucky_key(logits, row.sharpness, id);
        rows.push_back(row);
      }
      const std::vector<ChosenToken> chosen = choose(ctx(), {logits}, rows);
      EXPECT_EQ(chosen[0].id, order[kept - 1]) << "top-k " << row.top_k << ", top-p " << row.top_p;
      EXPECT_NE(chosen[1].id, order[kept]) << "top-k " << row.top_k << ", top-p " << row.top_p;
    }
  }
}

TEST_P(SamplingOp, ARowDrawsWhatItDrawsAloneAndOnTheReference) {
  const std::vector<Logits> logits{normal_logits(70'001, 2), Logits(70'001, 3.0F)};
  std::vector<SamplingRow> rows = with_keys({.sharpness = 1, .top_p = 0.95F}, 6);
  rows[2].top_k = rows[3].top_k = 20;
  rows[4].sharpness = 0;
  const std::vector<ChosenToken> together = choose(ctx(), logits, rows), plain = choose(reference(), logits, rows);
  for (size_t row = 0; row < rows.size(); ++row) {
    EXPECT_EQ(together[row].id, plain[row].id) << row;
    EXPECT_EQ(together[row].id, choose(ctx(), {logits[row % 2]}, {rows[row]})[0].id) << row;
  }
}

TEST_P(SamplingOp, BiasesAndPenaltiesCountTheDraftsBeforeARow) {
  Logits logits(kVocabulary, -50);
  logits[10] = 9;     // banned
  logits[4200] = 8;   // in the prompt: 8 / 2
  logits[9000] = 12;  // twice in the answer: 12 / 2 - 0.5 - 2 * 0.25 = 5, and 4.75 after one more
  logits[77] = -1;    // biased: 4.8, and then 4.8 / 2 - 0.75
  logits[5000] = 4.9F;
  const std::vector<LogitEdit> edits{{10, -INFINITY}, {4200, 0, 0, true}, {9000, 0, 2}, {77, 5.8F}};
  std::vector<SamplingRow> rows(4, {.repetition_penalty = 2, .presence_penalty = 0.5F, .frequency_penalty = 0.25F});
  for (int32_t row = 0; row < 4; ++row) rows[row].drafts = row;
  const std::vector<ChosenToken> chosen = choose(ctx(), {logits}, rows, edits, {9000, 5000, 77});
  for (int row = 0; row < 4; ++row) EXPECT_EQ(chosen[row].id, (std::array{9000, 5000, 77, 9000}[row]));
  for (const SamplingRow& row : {SamplingRow{}, {.sharpness = 1, .top_k = 2}})
    EXPECT_EQ(choose(ctx(), {{1, 2}}, {row}, {{0, -INFINITY}, {1, -INFINITY}})[0].fault, Fault::all_banned);
}

TEST_P(SamplingOp, LogProbabilitiesAreOfTheLogitsBeforeAnyEdit) {
  Logits logits = normal_logits(kVocabulary, 3);
  logits[8999] = logits[3] = logits[4] = 14;
  const std::vector<int32_t> order = likeliest_first(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  const std::vector<ChosenToken> chosen = choose(
      ctx(), {logits}, {{.top_count = kMostTopTokens}, {.sharpness = 3, .given_id = 6000, .top_count = 0}}, {{3, -30}});
  EXPECT_EQ(chosen[0].id, 4);
  EXPECT_EQ(chosen[1].id, 6000);
  // A few roundings of f32 values up to 32.
  for (const ChosenToken& token : chosen)
    EXPECT_LE(std::abs(token.log_probability(token.logit) - (logits[token.id] - std::log(sum))), 4e-6);
  for (int place = 0; place < kMostTopTokens; ++place) {
    EXPECT_EQ(chosen[0].top_ids[place], order[place]);
    EXPECT_EQ(chosen[0].top_logits[place], logits[order[place]]);
  }
}

std::vector<double> log_probabilities(const Logits& logits) {
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  std::vector<double> all;
  for (const double logit : logits) all.push_back(logit - std::log(sum));
  return all;
}

TEST_P(SamplingOp, ScoresFollowTheirDefinitionsAndFlagWhatIsNotFinite) {
  std::vector<Logits> own(5, normal_logits(kVocabulary, 4)), theirs = own;
  theirs[1] = normal_logits(kVocabulary, 3, 1);
  const Logits noise = normal_logits(kVocabulary, 0.01F, 2);
  std::ranges::transform(own[2], noise, theirs[2].begin(), std::plus<>());
  own[3].back() = INFINITY;
  theirs[4][4100] = NAN;
  const auto joined = [&](const std::vector<Logits>& rows) {
    std::vector<Tensor> all;
    for (const Logits& row : rows) all.push_back(Tensor::from(row, {1, kVocabulary}));
    return join_rows(all).to(device());
  };
  const std::vector<int32_t> targets{0, kVocabulary - 1, 4096, 1, 2};
  const ScoredRows rows{joined(own), Tensor::from(targets).to(device()), joined(theirs)};
  const Tensor scores = ctx().download(ops::score_rows(ctx(), rows));
  const Tensor alone = ctx().download(ops::score_rows(ctx(), {rows.logits, rows.targets}));
  for (int row = 0; row < 3; ++row) {
    const RowScore& score = *scores.row<RowScore>(row);
    const std::vector<double> q = log_probabilities(own[row]), p = log_probabilities(theirs[row]);
    double divergence = 0;
    for (int64_t id = 0; id < kVocabulary; ++id) divergence += std::exp(p[id]) * (p[id] - q[id]);
    EXPECT_NEAR(score.surprise, -q[targets[row]], 4e-6);
    EXPECT_NEAR(score.reference_surprise, -p[targets[row]], 4e-6);
    EXPECT_NEAR(score.divergence, divergence, 1e-6 * divergence + 2e-7);
    EXPECT_EQ(score.agreement, likeliest_first(own[row])[0] == likeliest_first(theirs[row])[0] ? 1 : 0);
    EXPECT_EQ(alone.row<RowScore>(row)->surprise, score.surprise);
  }
  EXPECT_EQ(scores.row<RowScore>(0)->divergence, 0);
  EXPECT_TRUE(std::isnan(scores.row<RowScore>(3)->surprise));
  EXPECT_TRUE(std::isnan(scores.row<RowScore>(4)->surprise));
  EXPECT_TRUE(std::isnan(alone.row<RowScore>(3)->surprise));
}

HB_TEST_ON_EVERY_BACKEND(SamplingOp);

}  // namespace
}  // namespace halfbyte::test
