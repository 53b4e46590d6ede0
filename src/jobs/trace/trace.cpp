#include "jobs/trace/trace.h"

#include <array>
#include <filesystem>
#include <set>

#include "core/error.h"
#include "io/staging.h"
#include "io/trace_source.h"
#include "jobs/h3/video/parts.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

struct CaseFamily {
  std::string_view name;
  Trace (*run)(const TraceCase&, const Progress&);
};

constexpr std::array kCaseFamilies{
    CaseFamily{"linear", trace_linear},
    CaseFamily{"lm", trace_language},
    CaseFamily{"h3", trace_h3},
    CaseFamily{"h3-video-vae", trace_h3_video_vae},
    CaseFamily{"h3-audio-vae", trace_h3_audio_vae},
    CaseFamily{"h3-text", trace_h3_text},
    CaseFamily{"h3-pipeline", trace_h3_pipeline},
};

const CaseFamily& case_family(const Json& name) {
  std::string known;
  for (const CaseFamily& family : kCaseFamilies) {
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

// Replacing an earlier trace is usual; replacing what the case reads would lose it.
std::vector<std::string> inputs_of(const TraceCase& job) {
  const std::string model = job.path(job.description["model"].string_or("case.json"));
  std::vector<std::string> inputs{job.path("case.json"), job.path("inputs.safetensors"), model};
  const Json& loras = job.options()["loras"];
  for (const Json& lora : loras.is_array() ? loras.array() : Json::Array()) {
    for (const Json* name : {&lora["file"], &lora["time_grid"], &job.options()["time_grid"]}) {
      if (name->is_string()) inputs.push_back(job.path(name->string()));
    }
  }
  if (is_pipeline_folder(model)) {
    const PipelineFiles parts = find_parts(model, {}, {kParts.begin(), kParts.end()}, job.choices);
    inputs.insert(inputs.end(), parts.paths.begin(), parts.paths.end());
  }
  return inputs;
}

}  // namespace

std::string TraceCase::path(const std::string& relative) const { return (fs::path(folder) / relative).string(); }

io::Checkpoint TraceCase::open_model() const {
  return runtime::open_checkpoint(path(description.at("model").string()), choices);
}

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
  const CaseFamily& family = case_family(job.description.at("family"));
  std::vector<std::string> inputs = inputs_of(job);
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
