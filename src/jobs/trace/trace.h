// A case is a folder: `case.json` names a family, a model, options and the stages to write, and `inputs.safetensors`
// holds the inputs. Each family maps its cases onto the functions that the other commands use.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "jobs/run.h"

namespace halfbyte::jobs {

/// The ids of `text` under the tokenizer in `folder`. Cases that hold a prompt need one.
using FolderTokenize = std::function<std::vector<int32_t>(const std::string& folder, const std::string& text)>;

struct TraceCase {
  std::string folder;
  Json description;
  std::vector<std::string> order;  ///< the stages to write
  Choices choices;                 ///< the user's, over cpu, f32 and w4a16
  FolderTokenize tokenize{};

  const Json& options() const { return description["options"]; }
  /// The path of a file that the case names.
  std::string path(const std::string& relative) const;
  io::Checkpoint open_model() const;
  io::SafetensorsFile open_inputs() const;
  /// As stored, on the host. Throws if the case lacks it.
  Tensor input(std::string_view name) const;
};

struct Trace {
  std::map<std::string, Tensor> stages{};  ///< of any type, on any device; those outside `order` are not written
  Json run{};                              ///< from `describe_run`
};

/// The families, which the table in trace.cpp lists. Each has finished its work on the device when it returns.
Trace trace_linear(const TraceCase& job, const Progress& progress);
Trace trace_language(const TraceCase& job, const Progress& progress);
Trace trace_h3(const TraceCase& job, const Progress& progress);
Trace trace_h3_video_vae(const TraceCase& job, const Progress& progress);
Trace trace_h3_audio_vae(const TraceCase& job, const Progress& progress);
Trace trace_h3_text(const TraceCase& job, const Progress& progress);
Trace trace_h3_pipeline(const TraceCase& job, const Progress& progress);

/// Runs the case in `folder` and writes its stages to `output` as f32. Reports `output`, `stages` and `run`.
Json trace(const std::string& folder, const std::string& output, const Choices& choices, const Progress& progress = {},
           const FolderTokenize& tokenize = {});

}  // namespace halfbyte::jobs
