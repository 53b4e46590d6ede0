#include "jobs/bench.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/random.h"
#include "jobs/decoder.h"
#include "jobs/measure.h"
#include "jobs/token_sampler.h"

namespace halfbyte::jobs {
namespace {

/// Enough to record the step and to bring in every page of the weights.
constexpr int64_t kWarmUpSteps = 4;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

void check_settings(const ResidentModel& resident, const BenchSettings& settings) {
  const int64_t limit = resident.model().max_positions();
  require(std::min({settings.prompt_tokens, settings.new_tokens, settings.repeats}) >= 1,
          "a benchmark needs at least 1 prompt token, 1 new token and 1 repeat");
  require(settings.prompt_tokens <= limit - settings.new_tokens, settings.prompt_tokens, " prompt tokens and ",
          settings.new_tokens, " new tokens are more than the ", limit, " that ", resident.checkpoint().path(),
          " takes");
}

std::vector<int32_t> random_prompt(int64_t length, int64_t vocabulary) {
  const Random random(0);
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

Json bench(ResidentModel& resident, const BenchSettings& settings, const Progress& progress) {
  check_settings(resident, settings);
  const std::vector<int32_t> prompt = random_prompt(settings.prompt_tokens, resident.model().vocabulary());
  Decoder decoder(resident);
  decoder.reserve(settings.prompt_tokens + settings.new_tokens);
  TokenSampler greedy({});

  std::vector<double> prefill_rates;
  std::vector<double> decode_rates;
  for (int64_t pass = 0; pass <= settings.repeats; ++pass) {
    // Within a pass this only gives the caller a chance to stop.
    const auto report = [&](int64_t /*done*/ = 0, int64_t /*total*/ = 0) {
      if (progress) progress(pass, settings.repeats + 1);
    };
    decoder.rewind(0);
    const Stopwatch prefill;
    std::span<const float> logits = decoder.prefill(prompt, report);
    const double prefill_seconds = prefill.seconds();

    const int64_t steps = pass == 0 ? std::min(kWarmUpSteps, settings.new_tokens) : settings.new_tokens;
    const Stopwatch decode;
    for (int64_t step = 0; step < steps; ++step) {
      logits = decoder.step(greedy.pick(logits, decoder.length()));
      report();
    }
    if (pass == 0) continue;
    decode_rates.push_back(static_cast<double>(steps) / decode.seconds());
    prefill_rates.push_back(static_cast<double>(settings.prompt_tokens) / prefill_seconds);
  }

  return Json::Object{{"prefill_tokens_per_second", median(prefill_rates)},
                      {"decode_tokens_per_second", median(decode_rates)},
                      {"prompt_tokens", settings.prompt_tokens},
                      {"new_tokens", settings.new_tokens},
                      {"repeats", settings.repeats},
                      {"load_seconds", resident.load_seconds()},
                      {"checkpoint_bytes", tensor_bytes(resident.checkpoint())},
                      {"weight_bytes", resident.model().weight_bytes()},
                      {"cache_bytes", decoder.cache_bytes()},
                      {"scratch_bytes", resident.ctx().arena().reserved_bytes()},
                      {"peak_resident_bytes", peak_resident_bytes()},
                      {"run", resident.describe_run()}};
}

}  // namespace halfbyte::jobs
