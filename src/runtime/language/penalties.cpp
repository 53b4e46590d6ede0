#include "runtime/language/penalties.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::runtime {
namespace {

constexpr double kLargestRepetitionPenalty = 1000;
constexpr double kLargestCountPenalty = 2;
constexpr double kLargestBias = 1e30;

float checked_count_penalty(double penalty, std::string_view kind) {
  require(std::abs(penalty) <= kLargestCountPenalty, "the ", kind, " penalty must be ", -kLargestCountPenalty, " to ",
          kLargestCountPenalty, ", where 0 is none, not ", penalty);
  return static_cast<float>(penalty);
}

}  // namespace

void check_repetition_penalty(double penalty) {
  require(penalty >= 1 / kLargestRepetitionPenalty && penalty <= kLargestRepetitionPenalty,
          "the repetition penalty must be ", 1 / kLargestRepetitionPenalty, " to ", kLargestRepetitionPenalty,
          ", where 1 is none, not ", penalty);
}

Penalties::Penalties(const PenaltySettings& settings, std::span<const int32_t> prompt, int64_t vocabulary)
    : repetition_(static_cast<float>(settings.repetition)),
      presence_(checked_count_penalty(settings.presence, "presence")),
      frequency_(checked_count_penalty(settings.frequency, "frequency")) {
  check_repetition_penalty(settings.repetition);
  for (const auto& [id, bias] : settings.logit_bias) {
    require(id >= 0 && id < vocabulary, "logit_bias names the token ", id, ", but the vocabulary has ids 0 to ",
            vocabulary - 1);
    require(bias <= kLargestBias, "logit_bias gives the token ", id, " a bias of ", bias,
            ", but must give a number up to ", kLargestBias);
    edit_of(id).bias = bias < -kLargestBias ? -INFINITY : static_cast<float>(bias);
  }
  if (repetition_ == 1) return;
  for (const int32_t id : prompt) edit_of(id).is_in_prompt = true;
}

LogitEdit& Penalties::edit_of(int32_t id) {
  const auto [place, is_new] = places_.try_emplace(id, edits_.size());
  if (is_new) edits_.push_back({id});
  return edits_[place->second];
}

void Penalties::add_to_answer(int32_t id) {
  if (counts_answer()) ++edit_of(id).answer_count;
}

SamplingRow Penalties::with_edits(SamplingRow row, int64_t drafts) const {
  row.edits = edits_.data();
  row.edit_count = static_cast<int32_t>(edits_.size());
  row.drafts = counts_answer() ? static_cast<int32_t>(drafts) : 0;
  row.repetition_penalty = repetition_;
  row.presence_penalty = presence_;
  row.frequency_penalty = frequency_;
  return row;
}

}  // namespace halfbyte::runtime
