#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/progress.h"
#include "io/checkpoint.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"

namespace halfbyte::io {

/// Reads every value in bounded memory. Throws at the first that cannot be right, and returns notes on what is only
/// suspicious. `progress`, which may be empty, is given bytes done and their total.
std::vector<std::string> verify(const Checkpoint& checkpoint, ThreadPool& threads, const Progress& progress);

}  // namespace halfbyte::io
