#pragma once

#include <cstdint>
#include <functional>

namespace halfbyte::models::h3_vae {

/// Called on the caller's thread as work is done. It may be empty, and may throw to stop the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

}  // namespace halfbyte::models::h3_vae
