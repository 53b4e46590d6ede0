#pragma once

#include "core/context.h"
#include "core/json.h"

namespace halfbyte::jobs {

/// `halfbyte` and its `compiler`; on a GPU also `cuda`, `cuda_driver` and `compute_capability`, or `hip`,
/// `hip_runtime` and `architecture`.
Json versions(const Context& ctx);

}  // namespace halfbyte::jobs
