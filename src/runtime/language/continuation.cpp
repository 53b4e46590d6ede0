#include "runtime/language/continuation.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace halfbyte::runtime {
namespace {

TokenLogprobs logprobs_of(const ChosenToken& chosen, int32_t id, float logit, int32_t top_count) {
  TokenLogprobs result{id, chosen.log_probability(logit)};
  for (int32_t i = 0; i < top_count; ++i)
    result.top.emplace_back(chosen.top_ids[i], chosen.log_probability(chosen.top_logits[i]));
  return result;
}

}  // namespace

Continuation::Continuation(const ResidentModel& resident, std::vector<int32_t> prompt, GenerateSettings settings,
                           int64_t max_context)
    : settings_(std::move(settings)),
      text_(std::move(prompt)),
      prompt_tokens_(length()),
      max_tokens_(std::min(settings_.max_tokens, settings_.max_length - prompt_tokens_)),
      sampler_(settings_.sampling),
      penalties_(settings_.penalties, text_, resident.model().vocabulary()) {
  const int64_t limit = resident.model().max_positions(), top_count = settings_.logprobs.value_or(0);
  require(prompt_tokens_ > 0, "the prompt has no tokens");
  require(prompt_tokens_ <= limit, "the prompt has ", prompt_tokens_, " tokens, but ", resident.checkpoint().path(),
          " takes at most ", limit);
  require(prompt_tokens_ <= max_context, "the prompt has ", prompt_tokens_,
          " tokens, but the cache's memory budget holds at most ", max_context);
  require(settings_.max_tokens >= 0, "the most tokens to generate must be 0 or more, not ", settings_.max_tokens);
  require(prompt_tokens_ < settings_.max_length, "the prompt has ", prompt_tokens_,
          " tokens, but the generation config has a max_length of ", settings_.max_length, "; give --max-tokens");
  require(top_count >= 0 && top_count <= kMostTopTokens, "logprobs must be 0 to ", kMostTopTokens, ", not ", top_count);
  resident.check_ids(text_);
  check_rules(settings_.rules, resident.model().vocabulary());
  last_length_ = prompt_tokens_ + std::min(max_tokens_, max_context + 1 - prompt_tokens_);
  top_count_ = static_cast<int32_t>(std::min(top_count, resident.model().vocabulary()));
  if (max_tokens_ == 0 && !scores_prompt()) end("length");
}

void Continuation::begin_prompt(int64_t reused) {
  if (has_answer()) return;
  event_.reused_tokens = reused;
  event_.prompt_logprobs.clear();
}

void Continuation::score_prompt(Decoder& decoder, const Tensor& output, int64_t first) {
  const int64_t count = std::min(output.rows(), prompt_tokens_ - first);
  for (int64_t begin = 0; begin < count; begin += decoder.most_rows()) {
    const int64_t end = std::min(begin + decoder.most_rows(), count);
    std::vector<SamplingRow> rows;
    for (int64_t row = begin; row < end; ++row)
      rows.push_back({.given_id = text_[first + row], .top_count = top_count_});
    decoder.choose(output.slice_rows(begin, end), rows);
    for (int64_t row = 0; row < end - begin; ++row) {
      const ChosenToken& chosen = decoder.chosen(row);
      require_no_fault(chosen.fault);
      event_.prompt_logprobs.push_back(logprobs_of(chosen, chosen.id, chosen.logit, top_count_));
    }
  }
}

SamplingRow Continuation::sampling(int64_t drafts) const {
  SamplingRow row = penalties_.with_edits(sampler_.row(length() + drafts), drafts);
  if (settings_.logprobs) row.top_count = top_count_;
  return row;
}

int32_t Continuation::pick(Decoder& decoder, int64_t row) const {
  const History history{text_, prompt_tokens_, length() - prompt_tokens_ + 1 == max_tokens_, settings_.stop_ids};
  if (!sampler_.needs_host() && !rules_apply(settings_.rules, history)) {
    require_no_fault(decoder.chosen(row).fault);
    return decoder.chosen(row).id;
  }
  return sampler_.pick(decoder.next_logits(row), length(), [&](std::span<float> logits) {
    apply_rules(settings_.rules, history, penalties_.with_edits({}), logits);
  });
}

void Continuation::take_token(Decoder& decoder, int64_t row) {
  if (!has_answer()) decoding_ = Stopwatch();
  const int32_t id = pick(decoder, row);
  if (const ChosenToken& chosen = decoder.chosen(row); settings_.logprobs) {
    require_no_fault(chosen.fault);
    const float logit = id == chosen.id ? chosen.logit : decoder.next_logits(row)[id];
    event_.logprobs.push_back(logprobs_of(chosen, id, logit, top_count_));
  }
  text_.push_back(id);
  penalties_.add_to_answer(id);
  event_.ids.push_back(id);
  event_.decode_seconds = decoding_.seconds();
  event_.finish = finish_at(id);
}

std::string_view Continuation::finish_at(int32_t id) const {
  if (std::ranges::find(settings_.stop_ids, id) != settings_.stop_ids.end()) return "stop";
  if (length() - prompt_tokens_ == max_tokens_) return "length";
  if (event_.prefill_seconds + event_.decode_seconds > settings_.max_seconds) return "time";
  return tokens_left() == 0 ? "context" : "";
}

void Continuation::end(std::string_view finish, std::exception_ptr error) {
  event_.finish = finish;
  event_.error = std::move(error);
}

Event Continuation::take_event() {
  Event taken = std::move(event_);
  event_ = {.request = taken.request,
            .finish = taken.finish,
            .reused_tokens = taken.reused_tokens,
            .drafted_tokens = taken.drafted_tokens,
            .accepted_drafts = taken.accepted_drafts,
            .prefill_seconds = taken.prefill_seconds,
            .decode_seconds = taken.decode_seconds};
  return taken;
}

}  // namespace halfbyte::runtime
