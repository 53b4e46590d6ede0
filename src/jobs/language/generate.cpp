#include "jobs/language/generate.h"

#include <algorithm>

#include "core/error.h"
#include "core/out_of_memory.h"

namespace halfbyte::jobs {
namespace {

double rate(int64_t tokens, double seconds) {
  return tokens > 0 && seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
}

Json describe(const TokenLogprobs& token) {
  Json::Array top;
  for (const auto& [id, logprob] : token.top) top.emplace_back(Json::Object{{"id", id}, {"logprob", double{logprob}}});
  return Json::Object{{"id", token.id}, {"logprob", double{token.logprob}}, {"top", top}};
}

/// Adds an event to its request's generation, and throws its error if it has one.
void follow(runtime::Scheduler& scheduler, const runtime::Event& event, const Request& request, Generation& result) {
  if (event.error) std::rethrow_exception(event.error);
  result.reused_tokens = event.reused_tokens;
  result.drafted_tokens = event.drafted_tokens;
  result.accepted_drafts = event.accepted_drafts;
  result.prefill_seconds = event.prefill_seconds;
  result.decode_seconds = event.decode_seconds;
  result.finish = event.finish;
  for (size_t i = 0; i < event.ids.size(); ++i) {
    result.ids.push_back(event.ids[i]);
    if (!event.logprobs.empty()) result.logprobs.push_back(event.logprobs[i]);
    if (request.on_logprobs) request.on_logprobs(event.logprobs.at(i));
    const bool is_stop_id = event.finish == "stop" && i + 1 == event.ids.size();
    if (is_stop_id || !request.on_token || request.on_token(event.ids[i])) continue;
    result.finish = "caller";
    return scheduler.cancel(event.request);
  }
}

}  // namespace

Json Generation::report() const {
  Json report = Json::Object{{"token_ids", Json::Array(ids.begin(), ids.end())},
                             {"finish_reason", finish},
                             {"prompt_tokens", prompt_tokens},
                             {"reused_tokens", reused_tokens},
                             {"drafted_tokens", drafted_tokens},
                             {"accepted_drafts", accepted_drafts},
                             {"prefill_tokens_per_second", rate(prompt_tokens - reused_tokens, prefill_seconds)},
                             {"decode_tokens_per_second", rate(std::ssize(ids) - 1, decode_seconds)}};
  Json::Array described(logprobs.size());
  std::ranges::transform(logprobs, described.begin(), describe);
  if (!logprobs.empty()) report.set("logprobs", described);
  return report;
}

Generation Generator::generate(const Request& request, const Progress& prefill_progress) try {
  // A draft head has to see the whole text, so the cache begins again when one is first wanted.
  const bool wants = runtime::wants_draft_head(resident_, request.settings.drafts);
  if (!scheduler_ || (wants && !asked_for_head_)) {
    scheduler_.reset();
    scheduler_ = std::make_unique<runtime::Scheduler>(
        resident_,
        runtime::SchedulerSettings{.cache_bytes = INT64_MAX, .serves_chats = is_chat_, .uses_draft_head = wants});
    asked_for_head_ = wants;
  }
  const runtime::Counters before = scheduler_->counters();
  const int64_t number = scheduler_->submit(request.prompt, request.settings);
  Generation result{.prompt_tokens = std::ssize(request.prompt)};
  try {
    for (int64_t fed = 0; scheduler_->has_work();) {
      const std::vector<runtime::Event> events = scheduler_->step();
      const runtime::Counters now = scheduler_->counters();
      if (prefill_progress && fed < now.prompt_tokens - before.prompt_tokens) {
        fed = now.prompt_tokens - before.prompt_tokens;
        prefill_progress(fed, result.prompt_tokens - (now.reused_tokens - before.reused_tokens));
      }
      for (const runtime::Event& event : events) follow(*scheduler_, event, request, result);
    }
  } catch (...) {
    scheduler_->cancel(number);
    throw;
  }
  return result;
} catch (const OutOfMemory& shortage) {
  scheduler_.reset();
  shortage.advise(resident_.ctx().arena(), "Shorten the prompt or the chat, or lower --max-tokens");
}

std::vector<Generation> generate_batch(runtime::ResidentModel& resident, std::span<const Request> requests,
                                       int64_t batch, const Progress& progress) try {
  const int64_t sequences = std::min(batch, std::clamp<int64_t>(std::ssize(requests), 1, runtime::kMostSequences));
  // Only a sequence that decodes alone has drafts, so in a larger batch a head is not worth running unasked.
  const bool uses_head = std::ranges::any_of(requests, [&](const Request& request) {
    return (sequences == 1 || request.settings.drafts) && runtime::wants_draft_head(resident, request.settings.drafts);
  });
  runtime::Scheduler scheduler(resident,
                               {.sequences = sequences, .may_exceed_budget = true, .uses_draft_head = uses_head});
  std::vector<Generation> results;
  for (const Request& request : requests) {
    try {
      scheduler.submit(request.prompt, request.settings);
    } catch (const Error& error) {
      fail("prompt ", results.size() + 1, " of ", requests.size(), ": ", error.what());
    }
    results.push_back({.prompt_tokens = std::ssize(request.prompt)});
  }
  for (int64_t ended = 0; scheduler.has_work();) {
    for (const runtime::Event& event : scheduler.step()) {
      follow(scheduler, event, requests[event.request], results[event.request]);
      if (!results[event.request].finish.empty()) ++ended;
    }
    if (progress) progress(ended, std::ssize(requests));
  }
  return results;
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Lower --batch or --max-tokens, or shorten the longest prompt");
}

}  // namespace halfbyte::jobs
