#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "jobs/language/generation_config.h"
#include "runtime/language/scheduler.h"

namespace halfbyte::jobs {

struct Generation {
  std::vector<int32_t> ids{};             ///< the new tokens, with the stop id if one ended them
  std::vector<TokenLogprobs> logprobs{};  ///< of each, if the settings ask for them
  std::string_view finish{};              ///< "stop", "length", "time", "context" (the model's limit) or "caller"
  int64_t prompt_tokens = 0;
  int64_t reused_tokens = 0;  ///< of the prompt, found in the cache
  int64_t drafted_tokens = 0;
  int64_t accepted_drafts = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;  ///< from the first new token to the last

  Json report() const;
};

/// Gets each new token but a stop id. Returning false ends the generation.
using OnToken = std::function<bool(int32_t id)>;

struct Request {
  std::vector<int32_t> prompt;
  GenerateSettings settings;
  OnToken on_token{};
  std::function<void(const TokenLogprobs&)> on_logprobs{};  ///< before `on_token`, and also for a stop id
};

/// Continues prompts. The cache stays between calls, so a prompt that extends an earlier one, as in a chat, costs only
/// its new tokens. A callback may throw; the generator remains usable.
class Generator {
 public:
  /// A chat's next prompt may part from the cache near the end of this one. With `is_chat`, a cache that cannot be cut
  /// back keeps a snapshot there.
  explicit Generator(runtime::ResidentModel& resident, bool is_chat = false) : resident_(resident), is_chat_(is_chat) {}

  Generation generate(const Request& request, const Progress& prefill_progress = {});

 private:
  runtime::ResidentModel& resident_;
  bool is_chat_;
  bool asked_for_head_ = false;
  std::unique_ptr<runtime::Scheduler> scheduler_;
};

/// Continues each prompt as `Generator` would alone, `batch` at a time: when one ends, the next takes its place.
/// All are checked before any runs. `progress` counts those that have ended.
std::vector<Generation> generate_batch(runtime::ResidentModel& resident, std::span<const Request> requests,
                                       int64_t batch, const Progress& progress = {});

}  // namespace halfbyte::jobs
