// The acceptance test of a fusion: one resident model samples with it off and on, and the latents must be bit-equal.
#pragma once

#include <string_view>

#include "jobs/h3/sample/sample.h"

namespace halfbyte::jobs {

/// The plan that both ways share: that of the run without the fusion, which needs more.
/// Throws if the options, the checkpoint or the active LoRAs leave the fusion nothing to do.
MemoryPlan plan_comparison(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion);

/// Runs the first `warmup_steps` both ways, then the whole job with `fusion` off and with it on. The result is the
/// last run's. Its report has the `comparison`. `progress` counts the steps of all four runs.
SampleResult compare_fusion(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion,
                            int64_t warmup_steps, const Progress& progress = {});

}  // namespace halfbyte::jobs
