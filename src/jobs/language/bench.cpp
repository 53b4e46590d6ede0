#include "jobs/language/evaluate.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/random.h"
#include "runtime/language/drafter.h"
#include "runtime/language/token_sampler.h"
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
  runtime::check_drafts(settings.drafts, *resident.model().make_cache(1));
  require(settings.drafts == 0 || settings.batch == 1,
          "only a sequence that decodes alone has drafts; leave out --batch or --drafts");
  require(settings.prompt_tokens <= limit - settings.drafts - settings.new_tokens, settings.prompt_tokens,
          " prompt tokens and ", settings.new_tokens + settings.drafts, " new tokens are more than the ", limit,
          " that ", resident.checkpoint().path(), " takes");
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

int32_t next_token(const runtime::Decoder& decoder, int64_t row) {
  runtime::require_no_fault(decoder.chosen(row).fault);
  return decoder.chosen(row).id;
}

/// One greedy step. `rows` has the last token of each sequence, and gets the next. Returns how many each has gained.
int64_t step(runtime::Decoder& decoder, std::vector<runtime::StepRow>& rows, int64_t drafts) {
  if (drafts == 0) {
    decoder.launch(rows);
    decoder.await();
    for (runtime::StepRow& row : rows) row.id = next_token(decoder, row.sequence);
    return 1;
  }
  decoder.launch(std::vector(1 + drafts, rows[0]),
                 decoder.can_draft(0) ? runtime::StepKind::head_drafts : runtime::StepKind::given_drafts);
  decoder.await();
  int64_t kept = 1;
  while (kept <= drafts && decoder.input(kept) == next_token(decoder, kept - 1)) ++kept;
  rows[0].id = next_token(decoder, kept - 1);
  decoder.keep(kept);
  return kept;
}

}  // namespace

Json bench(runtime::ResidentModel& resident, const BenchSettings& settings, const Progress& progress) try {
  check_settings(resident, settings);
  runtime::Decoder decoder(resident, {}, {settings.batch}, settings.drafts > 0 ? resident.draft_head() : nullptr);
  decoder.reserve(settings.prompt_tokens + settings.new_tokens + settings.drafts);
  std::vector<runtime::StepRow> rows(static_cast<size_t>(settings.batch));

  std::vector<double> prefill_rates;
  std::vector<double> decode_rates;
  std::vector<double> step_seconds;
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
      rows[sequence] = {sequence, next_token(decoder, 0)};
    }
    const double prefill_seconds = prefill.seconds();

    const runtime::Stopwatch decode;
    int64_t steps = 0, tokens = 0;
    for (; tokens < settings.new_tokens && (pass > 0 || steps < kWarmUpSteps); ++steps) {
      tokens += step(decoder, rows, settings.drafts);
      report();
    }
    if (pass == 0) continue;
    const double decode_seconds = decode.seconds();
    decode_rates.push_back(static_cast<double>(settings.batch * tokens) / decode_seconds);
    step_seconds.push_back(decode_seconds / static_cast<double>(steps));
    prefill_rates.push_back(static_cast<double>(settings.batch * settings.prompt_tokens) / prefill_seconds);
  }
  if (progress) progress(settings.repeats + 1, settings.repeats + 1);

  return Json::Object{{"prefill_tokens_per_second", median(prefill_rates)},
                      {"decode_tokens_per_second", median(decode_rates)},
                      {"step_seconds", median(step_seconds)},
                      {"prompt_tokens", settings.prompt_tokens},
                      {"new_tokens", settings.new_tokens},
                      {"repeats", settings.repeats},
                      {"batch", settings.batch},
                      {"drafts", settings.drafts},
                      {"load_seconds", resident.load_seconds()},
                      {"checkpoint_bytes", tensor_bytes(resident.checkpoint())},
                      {"weight_bytes", resident.model().weight_bytes()},
                      {"cache_bytes", decoder.cache().bytes()},
                      {"scratch_bytes", resident.ctx().arena().reserved_bytes()},
                      {"peak_resident_bytes", runtime::peak_resident_bytes()},
                      {"run", resident.describe_run()}};
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Lower --batch, --prompt-tokens or --new-tokens");
}

}  // namespace halfbyte::jobs
