#include "jobs/trace/trace.h"

#include <filesystem>
#include <set>

#include "core/error.h"
#include "io/staging.h"
#include "io/trace_source.h"
#include "models/family.h"
#include "runtime/language/decoder.h"
#include "runtime/options.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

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

/// The first options.prefill of input_ids run as a prompt, and the rest as decoded tokens.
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

CaseFamily case_family(const Json& name) {
  std::vector<CaseFamily> families = h3_case_families();
  families.insert(families.begin(), {{"linear", trace_linear}, {"lm", trace_language}});
  std::string known;
  for (const CaseFamily& family : families) {
    if (family.name == name.string()) return family;
    known += cat(known.empty() ? "" : ", ", family.name);
  }
  fail(name.where(), " is '", name.string(), "': expected one of ", known);
}

TraceCase read_case(const std::string& folder, Choices choices) {
  std::error_code ignored;
  const fs::path file = fs::is_regular_file(folder, ignored) ? fs::path(folder) : fs::path(folder) / "case.json";
  require(fs::exists(file, ignored), file.string(), " does not exist: a case is a folder with a case.json");
  if (choices.device.empty()) choices.device = "cpu";
  if (choices.dtype.empty()) choices.dtype = "f32";
  if (choices.precision.empty() && choices.recipe.empty()) choices.precision = "w4a16";

  TraceCase job{file.parent_path().string(), Json::read_file(file.string()), {}, choices};
  std::set<std::string_view> named;
  for (const Json& stage : job.description.at("order").array()) {
    if (named.insert(stage.string()).second) job.order.push_back(stage.string());
  }
  require(!job.order.empty(), job.description["order"].where(), " names no stage");
  return job;
}

}  // namespace

std::string TraceCase::path(const std::string& relative) const { return (fs::path(folder) / relative).string(); }

io::Checkpoint TraceCase::open_model() const { return runtime::open_checkpoint(model(), choices); }

io::SafetensorsFile TraceCase::open_inputs() const { return io::SafetensorsFile(path("inputs.safetensors")); }

Tensor TraceCase::input(std::string_view name) const {
  const io::SafetensorsFile inputs = open_inputs();
  require(inputs.find(name) != nullptr, inputs.path(), " has no tensor '", name, "', which this case needs");
  return inputs.tensor(name);
}

Json trace(const std::string& folder, const std::string& output, const Choices& choices, const Progress& progress,
           const FolderTokenize& tokenize) {
  TraceCase job = read_case(folder, choices);
  job.tokenize = tokenize;
  const CaseFamily family = case_family(job.description.at("family"));
  // Replacing an earlier trace is usual; replacing what the case reads would lose it.
  std::vector<std::string> inputs =
      family.other_inputs != nullptr ? family.other_inputs(job) : std::vector<std::string>();
  inputs.insert(inputs.end(), {job.path("case.json"), job.path("inputs.safetensors"), job.model()});
  if (fs::is_regular_file(folder)) inputs.push_back(folder);
  io::require_writable(output, inputs);
  Trace result = family.run(job, progress);

  std::vector<io::NamedTensor> tensors;
  Json::Array stages;
  for (const std::string& name : job.order) {
    const Tensor& stage = result.stages[name];
    require(static_cast<bool>(stage), job.description["order"].where(), " names '", name,
            "', which is no stage of this ", family.name, " case");
    tensors.push_back({name, stage.to(Device::cpu()).to(DType::f32)});
    stages.emplace_back(
        Json::Object{{"name", name}, {"shape", Json::Array(stage.shape().begin(), stage.shape().end())}});
  }
  io::write_trace(output, tensors, result.run.dump());
  return Json::Object{{"output", output}, {"stages", stages}, {"run", result.run}};
}

}  // namespace halfbyte::jobs
