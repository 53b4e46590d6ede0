// Where one run parts from another by more than rounding explains. docs/verifying.md has the method and the report.
#pragma once

#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "io/trace_source.h"
#include "jobs/run.h"

namespace halfbyte::jobs {

/// Compares the stages that both traces hold, some rows at a time. The dtype, precision, recipe and attention of
/// `choices` describe a run whose trace does not. With `exact`, any unequal bit is a divergence.
Json diff_traces(const io::TraceSource& actual, const io::TraceSource& expected, const Choices& choices = {},
                 bool exact = false, const Progress& progress = {});

struct CaptureOptions {
  bool reference_input = false;  ///< the MLP is fed the captured "norm2"
  bool isolate = false;          ///< every stage is fed its captured inputs
  bool exact = false;
  bool allow_missing = false;             ///< a capture folder may lack some of its four files
  std::optional<std::string> rounding{};  ///< "comfy" or "diffusers"
};

/// Recomputes each block of which `captures` holds stages, and compares. The dtype, precision, recipe and attention
/// of `choices` describe the captured run; the rest say where the reference runs.
Json diff_captures(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const Choices& choices = {},
                   const CaptureOptions& options = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
