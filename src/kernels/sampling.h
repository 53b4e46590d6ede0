// The operands of `ops/sampling.h`, and the formulas that every device shares.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "core/scalar.h"
#include "core/tensor.h"

namespace halfbyte {

constexpr int kMostTopTokens = 20;

/// What is known of one token before its logit is penalised.
struct LogitEdit {
  int32_t id = 0;
  float bias = 0;  ///< minus infinity bans the token
  int32_t answer_count = 0;
  bool is_in_prompt = false;
};

/// How one row's token is chosen.
struct SamplingRow {
  uint64_t key = 0;                  ///< random bits, which decide the draw
  const LogitEdit* edits = nullptr;  ///< on the logits' device, each id at most once
  int32_t edit_count = 0;
  int32_t drafts = 0;  ///< how many of `TokenChoice::drafts` count as part of the answer
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float sharpness = 0;  ///< 1 / temperature, or 0 for the largest logit
  int32_t top_k = 0;    ///< 0 keeps all
  float top_p = 1;
  float min_p = 0;
  int32_t given_id = -1;   ///< if not negative, this token is taken
  int32_t top_count = -1;  ///< if not negative, log-probabilities are wanted, with this many of the likeliest
};

/// Logits here are the model's own, before any edit.
struct ChosenToken {
  enum class Fault : uint8_t { none, not_finite, all_banned };

  int32_t id;  ///< 0 after a fault
  Fault fault;
  // The rest is written only if the row asks for log-probabilities.
  float logit;
  float largest;
  float log_sum;  ///< of exp(logit - largest)
  int32_t top_ids[kMostTopTokens];
  float top_logits[kMostTopTokens];

  float log_probability(float of_logit) const { return of_logit - largest - log_sum; }
};

struct TokenChoice {
  Tensor logits;      ///< f32 [rows, vocabulary]
  Tensor settings;    ///< u8 [rows, sizeof(SamplingRow)]
  Tensor results;     ///< u8 [rows, sizeof(ChosenToken)]
  Tensor ids;         ///< i32 [rows]: receives each result's id
  Tensor drafts{};    ///< i32
  bool draws = true;  ///< false promises that every `sharpness` is 0, which saves launches
};

/// How a row of logits fares, in nats. Without a reference the last three are 0.
struct RowScore {
  float surprise;  ///< minus the log-probability of the row's target; NaN if a logit on either side is not finite
  float reference_surprise;
  float divergence;  ///< KL(reference || the row)
  float agreement;   ///< 1 if both have the same likeliest token, the lowest id of equals
};
constexpr int64_t kRowScoreFloats = sizeof(RowScore) / sizeof(float);

struct ScoredRows {
  Tensor logits;       ///< f32 [rows, vocabulary]
  Tensor targets;      ///< i32 [rows], within the vocabulary
  Tensor reference{};  ///< logits of the same shape, if any
};

namespace kernels {

/// A row's softmax: token i has the probability exp(logit i - largest) / total.
struct Softmax {
  float largest;
  int32_t likeliest;
  double total;

  HB_HD double log_normaliser() const { return largest + log(total); }
};

/// `weighted_gaps` is the sum of the reference's exp(logit - largest) times its logit less the row's own.
HB_HD RowScore compare_rows(const Softmax& own, float own_logit, const Softmax& reference, float reference_logit,
                            double weighted_gaps) {
  const double divergence = weighted_gaps / reference.total + (own.log_normaliser() - reference.log_normaliser());
  return {static_cast<float>(own.log_normaliser() - own_logit),
          static_cast<float>(reference.log_normaliser() - reference_logit), static_cast<float>(fmax(divergence, 0.0)),
          own.likeliest == reference.likeliest ? 1.0F : 0.0F};
}

/// The weight of the likeliest token. Weights are integers so that their sums do not depend on the order.
constexpr float kFullWeight = 0x1p39F;

/// Tokens of weight 0 are never drawn.
HB_HD uint64_t weight_of(float logit, float largest, float sharpness) {
  return static_cast<uint64_t>(expf((logit - largest) * sharpness) * kFullWeight);
}

HB_HD uint64_t least_weight(const SamplingRow& row) {
  const auto least = static_cast<uint64_t>(row.min_p * kFullWeight);
  return least > 0 ? least : 1;
}

/// The weight that top-p keeps at least.
HB_HD uint64_t nucleus_weight(const SamplingRow& row, uint64_t total) {
  const auto share = static_cast<uint64_t>(static_cast<double>(total) * row.top_p);
  return share < total ? share + 1 : total;
}

HB_HD float edited_logit(float logit, const LogitEdit& edit, const SamplingRow& row) {
  logit += edit.bias;
  if (edit.is_in_prompt || edit.answer_count > 0)
    logit = logit < 0 ? logit * row.repetition_penalty : logit / row.repetition_penalty;
  if (edit.answer_count == 0) return logit;
  return logit - fmaf(static_cast<float>(edit.answer_count), row.frequency_penalty, row.presence_penalty);
}

/// Uniform in (0, 1), and finest near 0. The mix is MurmurHash3's last step.
HB_HD float uniform_for(uint64_t key, int32_t id) {
  uint64_t bits = key + static_cast<uint64_t>(id) * 0xD1342543DE82EF95ULL;
  bits = (bits ^ bits >> 33) * 0xFF51AFD7ED558CCDULL;
  bits = (bits ^ bits >> 33) * 0xC4CEB9FE1A85EC53ULL;
  return fminf(static_cast<float>(static_cast<int64_t>(bits >> 1 | 1)) * 0x1p-63F, 0x1.fffffep-1F);
}

/// The token of the largest score is a draw from the softmax: the second term is Gumbel noise.
HB_HD float score_of(float logit, float largest, float sharpness, float uniform) {
  return (logit - largest) * sharpness - logf(-log1pf(-uniform));
}

// The same choice on the host, in pieces between which rarer rules can stand.

struct Candidate {
  float logit;
  int32_t id;
  uint64_t weight;
};

/// The largest of `logits`, or NaN if any is not finite.
float largest_if_finite(std::span<const float> logits);
void apply_edits(const SamplingRow& row, std::span<const int32_t> drafts, std::span<float> logits);
/// The tokens that top-k, top-p and min-p leave, in any order. `largest` is finite.
std::vector<Candidate> keep_likeliest(const SamplingRow& row, std::span<const float> logits, float largest);
int32_t draw(const SamplingRow& row, std::span<const Candidate> candidates, float largest);

}  // namespace kernels
}  // namespace halfbyte
