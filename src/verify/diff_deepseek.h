#pragma once

#include <set>

#include "verify/diff.h"
#include "verify/noise.h"

namespace halfbyte::jobs {

/// `diff_captures` for DeepSeek-V4: recomputes each of `layers` whose input was captured too, as `options` say.
/// `numbers` describe the captured run.
Json diff_deepseek(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const std::set<int64_t>& layers,
                   const Options& options, const compare::Numbers& numbers, const CaptureOptions& asked,
                   const Progress& progress);

}  // namespace halfbyte::jobs
