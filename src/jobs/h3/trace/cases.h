#pragma once

#include "jobs/h3/sample/sampling.h"
#include "jobs/trace/trace.h"

namespace halfbyte::jobs {

/// The options that H3's cases share: `steps`, `sampler`, `schedule` (a name, or 1000 x each noise level), the shifts,
/// `preset`, `vsa_sparsity`, `sol` and `cache`.
SampleRequest read_sample_options(const Json& options);

Trace trace_h3(const TraceCase& job, const Progress& progress);
Trace trace_h3_video_vae(const TraceCase& job, const Progress& progress);
Trace trace_h3_audio_vae(const TraceCase& job, const Progress& progress);

}  // namespace halfbyte::jobs
