// A case is a folder: `case.json` names a family, a model, options and the stages to write, and `inputs.safetensors`
// holds the inputs. Each family maps its cases onto the functions that the other commands use.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/progress.h"
#include "io/checkpoint.h"
#include "nn/probe.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

/// The ids of `text` under the tokenizer in `folder`. Cases that hold a prompt need one.
using FolderTokenize = std::function<std::vector<int32_t>(const std::string& folder, const std::string& text)>;

struct TraceCase {
  std::string folder;
  Json description;
  std::vector<std::string> order;  ///< the stages to write
  LoadOptions asked;               ///< the user's, over cpu, f32 and w4a16
  FolderTokenize tokenize{};

  const Json& options() const { return description["options"]; }
  /// The path of a file that the case names.
  std::string path(const std::string& relative) const;
  std::string model() const { return path(description.at("model").string()); }
  io::Checkpoint open_model() const;
  io::SafetensorsFile open_inputs() const;
  /// As stored, on the host. Throws if the case lacks it.
  Tensor input(std::string_view name) const;
};

struct Trace {
  nn::Recorder recorder;                   ///< of `order`; it gives what `stages` lacks
  std::map<std::string, Tensor> stages{};  ///< of any type, on any device; those outside `order` are not written
  Json run{};                              ///< from `describe_run`
};

/// A value of a case's "family". Every language model is "lm".
struct CaseFamily {
  std::string_view name;
  void (*run)(const TraceCase&, const Progress&, Trace&);  ///< has finished its work on the device when it returns
  /// The files that it reads beside the case's own and the model.
  std::vector<std::string> (*other_inputs)(const TraceCase&) = nullptr;
};

/// The denoiser's and those of the other parts of its pipeline.
std::vector<CaseFamily> h3_case_families();

/// Runs the case in `folder` and writes its stages to `output` as f32. Reports `output`, `stages` and `run`.
Json trace(const std::string& folder, const std::string& output, const LoadOptions& asked,
           const Progress& progress = {}, const FolderTokenize& tokenize = {});

}  // namespace halfbyte::jobs
