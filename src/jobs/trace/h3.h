#pragma once

#include "jobs/h3/sample/sampling.h"

namespace halfbyte::jobs {

/// The options that H3's cases share: `steps`, `sampler`, `schedule` (a name, or 1000 x each noise level), the shifts,
/// `preset`, `vsa_sparsity`, `sol` and `cache`.
SampleRequest read_sample_options(const Json& options);

}  // namespace halfbyte::jobs
