// Time, memory and versions, for the reports of jobs.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/json.h"

namespace halfbyte::runtime {

/// Wall-clock time since it was made.
class Stopwatch {
 public:
  Stopwatch();
  double seconds() const;

 private:
  double start_seconds_;
};

/// The most host memory that this process has held, mapped files included; 0 where the system does not say.
int64_t peak_resident_bytes();

/// `halfbyte` and its `compiler`; on a GPU also `cuda`, `cuda_driver` and `compute_capability`, or `hip`,
/// `hip_runtime` and `architecture`.
Json versions(const Context& ctx);

}  // namespace halfbyte::runtime
