#pragma once

#include <cstdint>
#include <functional>

namespace halfbyte::jobs {

/// Called on the job's own thread as work is done; it may be empty. It may throw to stop the job, which then leaves
/// no output behind.
using Progress = std::function<void(int64_t done, int64_t total)>;

}  // namespace halfbyte::jobs
