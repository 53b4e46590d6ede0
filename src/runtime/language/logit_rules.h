// What a generation config does to the logits before a token is chosen, as transformers' logits processors do.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/sampling.h"

namespace halfbyte::runtime {

/// Added to the last id's logit when the text ends with the others. Minus infinity bans it.
struct SequenceBias {
  std::vector<int32_t> ids;
  float bias = 0;
};

/// Named as in generation_config.json, and applied in this order. For a decoder, the "encoder's" ids are the prompt.
struct LogitRules {
  std::vector<SequenceBias> sequence_bias{};  ///< with `bad_words_ids`
  double encoder_repetition_penalty = 1;
  // Here come the `Penalties`.
  int64_t no_repeat_ngram_size = 0;
  int64_t encoder_no_repeat_ngram_size = 0;
  int64_t min_length = 0;
  int64_t min_new_tokens = 0;
  std::vector<int32_t> forced_bos_token_id{};  ///< after a prompt of one token
  std::vector<int32_t> forced_eos_token_id{};  ///< as the last token that may be written
  int64_t decay_start = 0;                     ///< these two are `exponential_decay_length_penalty`
  double decay_factor = 1;
  std::vector<int32_t> suppress_tokens{};
  std::vector<int32_t> begin_suppress_tokens{};
};

/// The text so far.
struct History {
  std::span<const int32_t> ids;  ///< the prompt, then the answer
  int64_t prompt_tokens = 0;
  bool is_last_token = false;
  std::span<const int32_t> stop_ids{};
};

/// Throws if a setting is out of range, or a token that must be possible is outside the vocabulary.
void check_rules(const LogitRules& rules, int64_t vocabulary);
/// False if `apply_rules` would certainly make only the edits, so that the logits need not leave the GPU.
bool rules_apply(const LogitRules& rules, const History& history);
/// A banned token's logit becomes minus infinity. `edits` has the penalties.
void apply_rules(const LogitRules& rules, const History& history, const SamplingRow& edits, std::span<float> logits);

}  // namespace halfbyte::runtime
