#pragma once

#include <cstdint>
#include <exception>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "halfbyte/sampling.h"
#include "runtime/language/decoder.h"
#include "runtime/language/logit_rules.h"
#include "runtime/language/penalties.h"
#include "runtime/language/token_sampler.h"
#include "runtime/measure.h"

namespace halfbyte::runtime {

struct GenerateSettings {
  SamplerSettings sampling{};
  PenaltySettings penalties{};
  int64_t max_tokens = INT64_MAX;
  std::vector<int32_t> stop_ids{};
  LogitRules rules{};
  int64_t max_length = INT64_MAX;  ///< with the prompt
  double max_seconds = std::numeric_limits<double>::infinity();
  std::vector<std::string> stop_strings{};  ///< for the caller to watch, who has the tokenizer
  std::optional<int64_t> logprobs{};        ///< if set, new tokens have them, each with this many of the likeliest
  bool prompt_logprobs = false;             ///< so have the prompt's tokens after the first
  std::optional<int64_t> drafts{};          ///< how many a step verifies when there are any; if open, as many as pay
};

/// What has happened to one request since its last event.
struct Event {
  int64_t request = 0;
  std::vector<int32_t> ids{};  ///< with the stop id, if one ended them
  std::vector<TokenLogprobs> logprobs{};
  std::vector<TokenLogprobs> prompt_logprobs{};  ///< in the first event
  /// Empty while it goes on; then "stop", "length", "time", "context" (no more tokens fit) or "error".
  std::string_view finish{};
  std::exception_ptr error{};
  // These are totals.
  int64_t reused_tokens = 0;  ///< of the prompt, found in the cache
  int64_t drafted_tokens = 0;
  int64_t accepted_drafts = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;  ///< from the first new token to the last
};

/// One request's text from its prompt to its last token, and how each token is chosen. It runs nothing itself.
class Continuation {
 public:
  /// Throws if the prompt or the settings are wrong. The text may reach `max_context` tokens, and one more is chosen.
  Continuation(const ResidentModel& resident, std::vector<int32_t> prompt, GenerateSettings settings,
               int64_t max_context);

  const GenerateSettings& settings() const { return settings_; }
  /// The prompt and the answer.
  std::span<const int32_t> text() const { return text_; }
  int64_t length() const { return std::ssize(text_); }
  bool has_answer() const { return length() > prompt_tokens_; }
  /// The most tokens that may still be chosen.
  int64_t tokens_left() const { return last_length_ - length(); }
  bool has_ended() const { return !event_.finish.empty(); }
  /// True until the prompt has been scored, which needs all of it to run.
  bool scores_prompt() const { return settings_.prompt_logprobs && !has_answer(); }

  /// The prompt is about to run, from the token after those that are `reused`.
  void begin_prompt(int64_t reused);
  /// Takes the log-probabilities that `output` gives to the prompt's tokens from position `first` on.
  void score_prompt(Decoder& decoder, const Tensor& output, int64_t first);
  /// How to choose the token that follows the text and `drafts` more.
  SamplingRow sampling(int64_t drafts = 0) const;
  /// Adds the token that follows the decoder's `row`. Throws if there is none to choose.
  void take_token(Decoder& decoder, int64_t row);
  void end(std::string_view finish, std::exception_ptr error = nullptr);

  /// The next event, for the caller to add to.
  Event& event() { return event_; }
  bool has_event() const { return has_ended() || !event_.ids.empty(); }
  Event take_event();

 private:
  int32_t pick(Decoder& decoder, int64_t row) const;
  std::string_view finish_at(int32_t id) const;

  GenerateSettings settings_;
  std::vector<int32_t> text_;
  int64_t prompt_tokens_;
  int64_t max_tokens_;
  int64_t last_length_ = 0;
  int32_t top_count_ = 0;
  TokenSampler sampler_;
  Penalties penalties_;
  Event event_;
  Stopwatch decoding_;
};

}  // namespace halfbyte::runtime
