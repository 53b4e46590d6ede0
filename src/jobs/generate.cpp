#include "jobs/generate.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "jobs/measure.h"
#include "jobs/token_sampler.h"

namespace halfbyte::jobs {
namespace {

/// Room that a generation takes at once; most answers then never wait for the cache to grow.
constexpr int64_t kUsualAnswerTokens = 512;

Json read_generation_config(const io::Checkpoint& checkpoint) {
  const std::filesystem::path path = std::filesystem::path(checkpoint.folder()) / "generation_config.json";
  std::error_code ignored;
  return std::filesystem::exists(path, ignored) ? Json::read_file(path.string()) : Json();
}

std::vector<int32_t> read_ids(const Json& one_or_list) {
  if (one_or_list.is_null()) return {};
  std::vector<int32_t> ids;
  for (const Json& id : one_or_list.is_array() ? one_or_list.array() : Json::Array{one_or_list}) {
    if (id.integer() >= 0 && id.integer() <= INT32_MAX) ids.push_back(static_cast<int32_t>(id.integer()));
  }
  return ids;
}

double rate(int64_t tokens, double seconds) {
  return tokens > 0 && seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
}

}  // namespace

GenerateSettings generate_settings(const io::Checkpoint& checkpoint, const SamplingChoices& choices) {
  const Json config = read_generation_config(checkpoint);
  const bool samples = config["do_sample"].boolean_or(false) || choices.top_k || choices.top_p;
  GenerateSettings settings;
  settings.sampling = {choices.temperature.value_or(samples ? config["temperature"].number_or(1) : 0),
                       choices.top_k.value_or(std::max<int64_t>(config["top_k"].integer_or(0), 0)),
                       choices.top_p.value_or(config["top_p"].number_or(1)), choices.seed};
  settings.stop_ids = read_ids((config["eos_token_id"].is_null() ? checkpoint.config() : config)["eos_token_id"]);
  return settings;
}

Json Generation::report() const {
  return Json::Object{{"token_ids", Json::Array(ids.begin(), ids.end())},
                      {"finish_reason", finish},
                      {"prompt_tokens", prompt_tokens},
                      {"reused_tokens", reused_tokens},
                      {"prefill_tokens_per_second", rate(prompt_tokens - reused_tokens, prefill_seconds)},
                      {"decode_tokens_per_second", rate(std::ssize(ids) - 1, decode_seconds)}};
}

Generation Generator::generate(std::span<const int32_t> prompt, const GenerateSettings& settings,
                               const OnToken& on_token, const Progress& prefill_progress) {
  const int64_t limit = resident_.model().max_positions();
  Generation result{.ids = {}, .finish = "length", .prompt_tokens = std::ssize(prompt)};
  require(!prompt.empty(), "the prompt has no tokens");
  require(result.prompt_tokens <= limit, "the prompt has ", prompt.size(), " tokens, but ",
          resident_.checkpoint().path(), " takes at most ", limit);
  require(settings.max_tokens >= 0, "the most tokens to generate must be 0 or more, not ", settings.max_tokens);
  resident_.check_ids(prompt);
  TokenSampler sampler(settings.sampling);
  if (settings.max_tokens == 0) return result;

  // The last token runs even if it is cached, for its logits.
  const std::vector<int32_t>& cached = decoder_.tokens();
  result.reused_tokens =
      std::mismatch(prompt.begin(), prompt.end() - 1, cached.begin(), cached.end()).first - prompt.begin();
  decoder_.rewind(result.reused_tokens);
  decoder_.reserve(std::min(limit, result.prompt_tokens + std::min(settings.max_tokens, kUsualAnswerTokens)));
  const Stopwatch prefill;
  std::span<const float> logits = decoder_.prefill(prompt.subspan(result.reused_tokens), prefill_progress);
  result.prefill_seconds = prefill.seconds();

  const auto finish_at = [&](int32_t id) -> std::string_view {
    if (std::find(settings.stop_ids.begin(), settings.stop_ids.end(), id) != settings.stop_ids.end()) return "stop";
    if (on_token && !on_token(id)) return "caller";
    if (std::ssize(result.ids) == settings.max_tokens) return "length";
    return decoder_.length() == limit ? "context" : "";
  };
  const Stopwatch decode;
  while (true) {
    result.ids.push_back(sampler.pick(logits, decoder_.length()));
    result.finish = finish_at(result.ids.back());
    if (!result.finish.empty()) break;
    logits = decoder_.step(result.ids.back());
  }
  result.decode_seconds = decode.seconds();
  return result;
}

}  // namespace halfbyte::jobs
