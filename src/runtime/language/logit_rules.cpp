#include "runtime/language/logit_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "runtime/language/penalties.h"

namespace halfbyte::runtime {
namespace {

using Ids = std::span<const int32_t>;

constexpr float kBanned = -std::numeric_limits<float>::infinity();

int64_t new_tokens(const History& history) { return std::ssize(history.ids) - history.prompt_tokens; }

bool is_too_short(const LogitRules& rules, const History& history) {
  return std::ssize(history.ids) < rules.min_length || new_tokens(history) < rules.min_new_tokens;
}

/// A forced first token does not count as the beginning.
bool is_beginning(const LogitRules& rules, const History& history) {
  return new_tokens(history) == (history.prompt_tokens == 1 && !rules.forced_bos_token_id.empty() ? 1 : 0);
}

Ids forced_ids(const LogitRules& rules, const History& history) {
  if (history.is_last_token && !rules.forced_eos_token_id.empty()) return rules.forced_eos_token_id;
  return history.ids.size() == 1 ? Ids(rules.forced_bos_token_id) : Ids();
}

/// Configs name ids beyond the vocabulary, which can never come.
void ban(Ids ids, std::span<float> logits) {
  for (const int32_t id : ids) {
    if (id < std::ssize(logits)) logits[id] = kBanned;
  }
}

void add_bias(const SequenceBias& sequence, Ids text, std::span<float> logits) {
  const Ids before = Ids(sequence.ids).first(sequence.ids.size() - 1);
  if (before.size() <= text.size() && std::ranges::equal(before, text.last(before.size())))
    logits[sequence.ids.back()] += sequence.bias;
}

/// The inverse of a repetition penalty, once for each token of the prompt.
void favour_the_prompt(Ids prompt, double penalty, std::span<float> logits) {
  if (penalty == 1) return;
  const Penalties inverse({.repetition = 1 / penalty}, prompt, std::ssize(logits));
  kernels::apply_edits(inverse.with_edits({}), {}, logits);
}

/// Bans each token that would end `text` with `size` tokens that stand in a row in `source`.
void ban_repeats(Ids source, int64_t size, Ids text, std::span<float> logits) {
  if (size <= 0 || size > std::ssize(source)) return;
  const Ids tail = text.last(size - 1);
  for (int64_t first = 0; first + size <= std::ssize(source); ++first) {
    if (std::ranges::equal(tail, source.subspan(first, size - 1))) logits[source[first + size - 1]] = kBanned;
  }
}

/// logit += |logit| (factor^n - 1), for the stop ids, n tokens after the start.
void favour_the_end(const LogitRules& rules, const History& history, std::span<float> logits) {
  constexpr double kLargest = 1e30;
  const int64_t late = new_tokens(history) - rules.decay_start;
  if (rules.decay_factor == 1 || late <= 0) return;
  const double growth = std::min(std::pow(rules.decay_factor, static_cast<double>(late)), kLargest) - 1;
  for (auto id = history.stop_ids.begin(); id != history.stop_ids.end(); ++id) {
    const bool is_repeated = std::find(history.stop_ids.begin(), id, *id) != id;
    if (is_repeated || *id >= std::ssize(logits) || logits[*id] == kBanned) continue;
    logits[*id] += static_cast<float>(std::min(std::abs(logits[*id]) * growth, kLargest));
  }
}

}  // namespace

void check_rules(const LogitRules& rules, int64_t vocabulary) {
  check_repetition_penalty(rules.encoder_repetition_penalty);
  const auto check = [&](Ids ids, std::string_view key) {
    for (const int32_t id : ids)
      require(id < vocabulary, key, " names the token ", id, ", but the vocabulary ends at ", vocabulary - 1);
  };
  for (const SequenceBias& sequence : rules.sequence_bias) check(sequence.ids, "sequence_bias or bad_words_ids");
  check(rules.forced_bos_token_id, "forced_bos_token_id");
  check(rules.forced_eos_token_id, "forced_eos_token_id");
}

bool rules_apply(const LogitRules& rules, const History& history) {
  return !rules.sequence_bias.empty() || rules.encoder_repetition_penalty != 1 || rules.no_repeat_ngram_size > 0 ||
         rules.encoder_no_repeat_ngram_size > 0 || is_too_short(rules, history) ||
         !forced_ids(rules, history).empty() || rules.decay_factor != 1 || !rules.suppress_tokens.empty() ||
         (is_beginning(rules, history) && !rules.begin_suppress_tokens.empty());
}

void apply_rules(const LogitRules& rules, const History& history, const SamplingRow& edits, std::span<float> logits) {
  const Ids prompt = history.ids.first(history.prompt_tokens);
  for (const SequenceBias& sequence : rules.sequence_bias) add_bias(sequence, history.ids, logits);
  favour_the_prompt(prompt, rules.encoder_repetition_penalty, logits);
  kernels::apply_edits(edits, {}, logits);
  ban_repeats(history.ids, rules.no_repeat_ngram_size, history.ids, logits);
  ban_repeats(prompt, rules.encoder_no_repeat_ngram_size, history.ids, logits);
  if (is_too_short(rules, history)) ban(history.stop_ids, logits);
  if (const Ids forced = forced_ids(rules, history); !forced.empty()) {
    std::ranges::fill(logits, kBanned);
    for (const int32_t id : forced) logits[id] = 0;
  }
  favour_the_end(rules, history, logits);
  ban(rules.suppress_tokens, logits);
  if (is_beginning(rules, history)) ban(rules.begin_suppress_tokens, logits);
}

}  // namespace halfbyte::runtime
