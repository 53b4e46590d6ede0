#pragma once

#include <cstdint>
#include <functional>

namespace halfbyte {

/// Called on the caller's own thread as work is done; it may be empty. It may throw to stop the work, which then leaves
/// no output behind.
using Progress = std::function<void(int64_t done, int64_t total)>;

}  // namespace halfbyte
