#include "jobs/language/evaluate.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/random.h"
#include "runtime/language/decoder.h"
#include "runtime/measure.h"

namespace halfbyte::jobs {
namespace {

/// Enough to record the step and to bring in every page of the weights.
constexpr int64_t kWarmUpSteps = 4;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

void check_settings(const runtime::ResidentModel& resident, const BenchSettings& settings) {
  const int64_t limit = resident.model().max_positions();
  require(std::min({settings.prompt_tokens, settings.new_tokens, settings.repeats, settings.batch}) >= 1,
          "a benchmark needs at least 1 prompt token, 1 new token, 1 repeat and 1 sequence");
  require(settings.prompt_tokens <= limit - settings.new_tokens, settings.prompt_tokens, " prompt tokens and ",
          settings.new_tokens, " new tokens are more than the ", limit, " that ", resident.checkpoint().path(),
          " takes");
}

std::vector<int32_t> random_prompt(int64_t length, int64_t vocabulary, int64_t sequence) {
  const Random random(static_cast<uint64_t>(sequence));
  std::vector<int32_t> ids(static_cast<size_t>(length));
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(random.bits(i) % vocabulary);
  return ids;
}

int64_t tensor_bytes(const io::Checkpoint& checkpoint) {
  int64_t total = 0;
  for (const std::string& name : checkpoint.names()) total += checkpoint.entry(name).bytes;
  return total;
}

}  // namespace

Json bench(runtime::ResidentModel& resident, const BenchSettings& settings, const Progress& progress) try {
  check_settings(resident, settings);
  runtime::Decoder decoder(resident, {}, settings.batch);
  decoder.reserve(settings.prompt_tokens + settings.new_tokens);
  std::vector<runtime::Decoder::Token> tokens(static_cast<size_t>(settings.batch));

  std::vector<double> prefill_rates;
  std::vector<double> decode_rates;
  for (int64_t pass = 0; pass <= settings.repeats; ++pass) {
    // Within a pass this only gives the caller a chance to stop.
    const auto report = [&](int64_t /*done*/ = 0, int64_t /*total*/ = 0) {
      if (progress) progress(pass, settings.repeats + 1);
    };
    const runtime::Stopwatch prefill;
    for (int64_t sequence = 0; sequence < settings.batch; ++sequence) {
      decoder.rewind(0, sequence);
      decoder.add_prompt(random_prompt(settings.prompt_tokens, resident.model().vocabulary(), sequence), sequence,
                         report);
      tokens[sequence] = {sequence, decoder.argmax(0)};
    }
    const double prefill_seconds = prefill.seconds();

    const int64_t steps = pass == 0 ? std::min(kWarmUpSteps, settings.new_tokens) : settings.new_tokens;
    const runtime::Stopwatch decode;
    for (int64_t step = 0; step < steps; ++step) {
      decoder.advance(tokens);
      for (runtime::Decoder::Token& token : tokens) token.id = decoder.argmax(token.sequence);
      report();
    }
    if (pass == 0) continue;
    decode_rates.push_back(static_cast<double>(settings.batch * steps) / decode.seconds());
    prefill_rates.push_back(static_cast<double>(settings.batch * settings.prompt_tokens) / prefill_seconds);
  }

  return Json::Object{{"prefill_tokens_per_second", median(prefill_rates)},
                      {"decode_tokens_per_second", median(decode_rates)},
                      {"prompt_tokens", settings.prompt_tokens},
                      {"new_tokens", settings.new_tokens},
                      {"repeats", settings.repeats},
                      {"batch", settings.batch},
                      {"load_seconds", resident.load_seconds()},
                      {"checkpoint_bytes", tensor_bytes(resident.checkpoint())},
                      {"weight_bytes", resident.model().weight_bytes()},
                      {"cache_bytes", decoder.cache_bytes()},
                      {"scratch_bytes", resident.ctx().arena().reserved_bytes()},
                      {"peak_resident_bytes", runtime::peak_resident_bytes()},
                      {"run", resident.describe_run()}};
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Lower --batch, --prompt-tokens or --new-tokens");
}

}  // namespace halfbyte::jobs
