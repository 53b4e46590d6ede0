#pragma once

#include "core/json.h"
#include "core/progress.h"
#include "io/checkpoint.h"

namespace halfbyte::jobs {

struct InspectOptions {
  bool verify = false;  ///< also read every value, in bounded memory, and throw at the first that cannot be right
  int threads = 0;
};

/// The dialect and its evidence, each layer's format, and the memory that the weights need. The checkpoint need not be
/// a whole model. docs/checkpoints.md lists the report's keys.
Json inspect(const io::Checkpoint& checkpoint, const InspectOptions& options = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
