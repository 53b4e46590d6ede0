#include "jobs/language/generate.h"

#include <algorithm>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "runtime/measure.h"

namespace halfbyte::jobs {
namespace {

/// Room that a generation takes at once; most answers then never wait for the cache to grow.
constexpr int64_t kUsualAnswerTokens = 512;
/// A chat template rewrites the opening of an answer once it is history. Qwen's is 7 tokens long.
constexpr int64_t kTokensAfterMark = 16;

double rate(int64_t tokens, double seconds) {
  return tokens > 0 && seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
}

/// One prompt's way from its first token to its last.
class Continuation {
 public:
  /// Throws if the prompt or the settings are wrong. The arguments must outlive it.
  Continuation(const runtime::ResidentModel& resident, std::span<const int32_t> prompt,
               const GenerateSettings& settings, const OnToken& on_token)
      : prompt_(prompt),
        settings_(settings),
        on_token_(on_token),
        limit_(resident.model().max_positions()),
        max_tokens_(std::min(settings.max_tokens, settings.max_length - std::ssize(prompt))),
        sampler_(settings.sampling),
        result_{.ids = {}, .finish = settings.max_tokens == 0 ? "length" : "", .prompt_tokens = std::ssize(prompt)} {
    require(!prompt.empty(), "the prompt has no tokens");
    require(result_.prompt_tokens <= limit_, "the prompt has ", prompt.size(), " tokens, but ",
            resident.checkpoint().path(), " takes at most ", limit_);
    require(settings.max_tokens >= 0, "the most tokens to generate must be 0 or more, not ", settings.max_tokens);
    require(result_.prompt_tokens < settings.max_length, "the prompt has ", prompt.size(),
            " tokens, but the generation config has a max_length of ", settings.max_length, "; give --max-tokens");
    resident.check_ids(prompt);
    runtime::check_rules(settings.rules, resident.model().vocabulary());
  }

  bool has_ended() const { return !result_.finish.empty(); }
  const Generation& result() const { return result_; }
  int64_t usual_length() const {
    return std::min(limit_, result_.prompt_tokens + std::min(max_tokens_, kUsualAnswerTokens));
  }
  runtime::Decoder::Token last_token() const { return {sequence_, result_.ids.back()}; }

  /// Runs what `sequence` lacks of the prompt, whose first tokens it holds, and chooses the first new token.
  void start(runtime::Decoder& decoder, int64_t sequence, bool keeps_mark, const Progress& progress) {
    sequence_ = sequence;
    text_.assign(prompt_.begin(), prompt_.end());
    result_.reused_tokens = decoder.length(sequence);
    const std::span<const int32_t> rest = prompt_.subspan(result_.reused_tokens);
    const int64_t before_mark = keeps_mark ? std::max<int64_t>(std::ssize(rest) - kTokensAfterMark, 0) : 0;
    const auto add = [&](int64_t first, int64_t end) {
      decoder.add_prompt(rest.subspan(first, end - first), sequence, [&](int64_t done, int64_t /*total*/) {
        if (progress) progress(first + done, std::ssize(rest));
      });
    };
    const runtime::Stopwatch prefill;
    if (before_mark > 0) {
      add(0, before_mark);
      decoder.snapshot(sequence);
    }
    add(before_mark, std::ssize(rest));
    result_.prefill_seconds = prefill.seconds();
    decoding_ = runtime::Stopwatch();
    choose(decoder, 0);
  }

  /// Takes the next token from the decoder's prediction `row`.
  void choose(runtime::Decoder& decoder, int64_t row) {
    const int64_t position = decoder.length(sequence_);
    result_.ids.push_back(pick(decoder, row, position));
    text_.push_back(result_.ids.back());
    result_.finish = finish_at(result_.ids.back(), position);
    result_.decode_seconds = decoding_.seconds();
    if (has_ended()) sampler_ = runtime::TokenSampler({});  // frees a buffer as large as the vocabulary
  }

 private:
  int32_t pick(runtime::Decoder& decoder, int64_t row, int64_t position) {
    const runtime::History history{text_, result_.prompt_tokens, std::ssize(result_.ids) + 1 == max_tokens_,
                                   settings_.stop_ids};
    if (!runtime::rules_apply(settings_.rules, history))
      return sampler_.is_greedy() ? decoder.argmax(row) : sampler_.pick(decoder.next_logits(row), position);
    return sampler_.pick(decoder.next_logits(row), position,
                         [&](std::span<float> logits) { runtime::apply_rules(settings_.rules, history, logits); });
  }

  std::string_view finish_at(int32_t id, int64_t position) const {
    if (std::ranges::find(settings_.stop_ids, id) != settings_.stop_ids.end()) return "stop";
    if (on_token_ && !on_token_(id)) return "caller";
    if (std::ssize(result_.ids) == max_tokens_) return "length";
    if (result_.prefill_seconds + decoding_.seconds() > settings_.max_seconds) return "time";
    return position == limit_ ? "context" : "";
  }

  std::span<const int32_t> prompt_;
  const GenerateSettings& settings_;
  const OnToken& on_token_;
  int64_t limit_;
  int64_t max_tokens_;
  runtime::TokenSampler sampler_;
  std::vector<int32_t> text_;  ///< the prompt and the answer
  Generation result_;
  int64_t sequence_ = 0;
  runtime::Stopwatch decoding_;
};

bool is_running(const Continuation* continuation) { return continuation != nullptr && !continuation->has_ended(); }

/// One step for those that are running. Returns how many they were.
int64_t advance(runtime::Decoder& decoder, std::vector<Continuation*> places) {
  std::erase_if(places, [](const Continuation* place) { return !is_running(place); });
  if (places.empty()) return 0;
  std::vector<runtime::Decoder::Token> tokens(places.size());
  std::ranges::transform(places, tokens.begin(), &Continuation::last_token);
  decoder.advance(tokens);
  for (int64_t row = 0; row < std::ssize(places); ++row) places[row]->choose(decoder, row);
  return std::ssize(places);
}

std::vector<Continuation> check_requests(const runtime::ResidentModel& resident, std::span<const Request> requests) {
  std::vector<Continuation> all;
  for (const Request& request : requests) {
    try {
      all.emplace_back(resident, request.prompt, request.settings, request.on_token);
    } catch (const Error& error) {
      fail("prompt ", all.size() + 1, " of ", requests.size(), ": ", error.what());
    }
  }
  return all;
}

}  // namespace

Json Generation::report() const {
  return Json::Object{{"token_ids", Json::Array(ids.begin(), ids.end())},
                      {"finish_reason", finish},
                      {"prompt_tokens", prompt_tokens},
                      {"reused_tokens", reused_tokens},
                      {"prefill_tokens_per_second", rate(prompt_tokens - reused_tokens, prefill_seconds)},
                      {"decode_tokens_per_second", rate(std::ssize(ids) - 1, decode_seconds)}};
}

Generation Generator::generate(std::span<const int32_t> prompt, const GenerateSettings& settings,
                               const OnToken& on_token, const Progress& prefill_progress) try {
  Continuation continuation(resident_, prompt, settings, on_token);
  if (continuation.has_ended()) return continuation.result();
  // The last token runs even if it is cached, for its logits.
  const std::vector<int32_t>& cached = decoder_.tokens();
  decoder_.rewind(std::mismatch(prompt.begin(), prompt.end() - 1, cached.begin(), cached.end()).first - prompt.begin());
  decoder_.reserve(continuation.usual_length());
  continuation.start(decoder_, 0, is_chat_ && decoder_.needs_snapshots(), prefill_progress);
  while (!continuation.has_ended()) advance(decoder_, {&continuation});
  return continuation.result();
} catch (const OutOfMemory& shortage) {
  decoder_.release();
  shortage.advise(resident_.ctx().arena(), "Shorten the prompt or the chat, or lower --max-tokens");
}

std::vector<Generation> generate_batch(runtime::ResidentModel& resident, std::span<const Request> requests,
                                       int64_t batch, const Progress& progress) try {
  require(batch >= 1, "a batch needs at least 1 sequence, not ", batch);
  std::vector<Continuation> all = check_requests(resident, requests);
  if (all.empty()) return {};
  std::vector<Continuation*> places(std::min(static_cast<size_t>(batch), all.size()));
  runtime::Decoder decoder(resident, {}, std::ssize(places));
  decoder.reserve(std::ranges::max_element(all, {}, &Continuation::usual_length)->usual_length());

  auto waiting = all.begin();
  const auto report = [&](int64_t /*done*/ = 0, int64_t /*total*/ = 0) {
    if (progress) progress(waiting - all.begin() - std::ranges::count_if(places, is_running), std::ssize(all));
  };
  do {
    for (int64_t sequence = 0; sequence < std::ssize(places); ++sequence) {
      while (!is_running(places[sequence]) && waiting != all.end()) {
        places[sequence] = &*waiting++;
        decoder.rewind(0, sequence);
        if (is_running(places[sequence])) places[sequence]->start(decoder, sequence, /*keeps_mark=*/false, report);
      }
    }
    report();
  } while (advance(decoder, places) > 0);

  std::vector<Generation> results(all.size());
  std::ranges::transform(all, results.begin(), &Continuation::result);
  return results;
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Lower --batch or --max-tokens, or shorten the longest prompt");
}

}  // namespace halfbyte::jobs
