// Cases of the family "lm": the first options.prefill of input_ids run as a prompt, and the rest as decoded tokens.
#include "core/error.h"
#include "jobs/decoder.h"
#include "jobs/trace.h"

namespace halfbyte::jobs {

Trace trace_language(const TraceCase& job, const Progress& progress) {
  const std::vector<int32_t> ids = token_ids(job.input("input_ids"), job.path("inputs.safetensors") + ": input_ids");
  const Json& asked = job.options()["prefill"];
  const int64_t prefill = asked.integer_or(std::ssize(ids));
  require(prefill >= 0 && prefill <= std::ssize(ids), asked.where(), " is ", prefill, ", but input_ids has ",
          ids.size(), " tokens");
  ResidentModel resident(job.open_model(), job.choices);

  std::vector<std::string> inner = job.order;
  std::erase(inner, "logits");
  nn::Recorder recorder(inner);
  Trace trace;
  trace.stages["logits"] =
      all_logits(resident, ids, prefill, inner.empty() ? nn::Probe() : nn::Probe(recorder), progress);
  for (const std::string& stage : inner) trace.stages[stage] = recorder.result(stage);
  trace.run = resident.describe_run();
  return trace;
}

}  // namespace halfbyte::jobs
