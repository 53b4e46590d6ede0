// Where one run parts from another by more than rounding explains. docs/guides/verifying.md has the method.
#pragma once

#include <optional>
#include <string>

#include "core/progress.h"
#include "io/checkpoint.h"
#include "io/trace_source.h"
#include "verify/report.h"

namespace halfbyte::verify {

/// Compares the stages that both traces hold, some rows at a time. The dtype, precision, recipe and attention of
/// `asked` describe a run whose trace does not. With `exact`, any unequal bit is a divergence.
Report diff_traces(const io::TraceSource& actual, const io::TraceSource& expected, const LoadOptions& asked = {},
                   bool exact = false, const Progress& progress = {});

struct CaptureOptions {
  bool reference_input = false;  ///< the MLP is fed the captured "norm2"
  bool isolate = false;          ///< every stage is fed its captured inputs
  bool exact = false;
  bool allow_missing = false;             ///< a capture folder may lack some of its four files
  std::optional<std::string> rounding{};  ///< "comfy" or "diffusers"
};

/// Recomputes each layer of which `captures` holds stages, and compares. The dtype, precision, recipe and attention
/// of `asked` describe the captured run; the rest say where the reference runs.
Report diff_captures(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const LoadOptions& asked = {},
                     const CaptureOptions& options = {}, const Progress& progress = {});

/// The table that knows most of the trace's names, with the other families' inputs and outputs added.
models::StageTable table_for(const io::TraceSource& trace);

/// First the stages whose order the trace records. Then the inputs, the layers by number with their stages in the
/// table's order, and the outputs. Other names sort as text, with numbers by value.
std::vector<const io::TraceStage*> execution_order(const io::TraceSource& trace, const models::StageTable& table);

}  // namespace halfbyte::verify
