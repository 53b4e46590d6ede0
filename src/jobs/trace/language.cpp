// Cases of the family "lm": the first options.prefill of input_ids run as a prompt, and the rest as decoded tokens.
#include "core/error.h"
#include "jobs/trace/trace.h"
#include "runtime/language/decoder.h"

namespace halfbyte::jobs {
namespace {

/// `asked` is the prompt's length, or a list of its chunks' lengths.
std::vector<int64_t> chunk_ends(const Json& asked, int64_t tokens) {
  std::vector<int64_t> ends{0};
  for (const Json& chunk : asked.is_array() ? asked.array() : Json::Array{asked}) {
    const int64_t length = chunk.integer_or(tokens);
    require(length >= 0 && length <= tokens - ends.back(), asked.where(), " is ", asked.dump(), ", but input_ids has ",
            tokens, " tokens");
    ends.push_back(ends.back() + length);
  }
  return ends;
}

}  // namespace

Trace trace_language(const TraceCase& job, const Progress& progress) {
  const std::vector<int32_t> ids =
      runtime::token_ids(job.input("input_ids"), job.path("inputs.safetensors") + ": input_ids");
  const std::vector<int64_t> cuts = chunk_ends(job.options()["prefill"], std::ssize(ids));
  runtime::ResidentModel resident(job.open_model(), job.choices);

  std::vector<std::string> inner = job.order;
  std::erase(inner, "logits");
  nn::Recorder recorder(inner);
  Trace trace;
  trace.stages["logits"] = runtime::all_logits(resident, ids, cuts.back(),
                                               inner.empty() ? nn::Probe() : nn::Probe(recorder), progress, cuts);
  for (const std::string& stage : inner) trace.stages[stage] = recorder.result(stage);
  trace.run = resident.describe_run();
  return trace;
}

}  // namespace halfbyte::jobs
