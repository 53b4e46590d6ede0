#pragma once

#include "core/json.h"
#include "core/progress.h"
#include "io/checkpoint.h"

namespace halfbyte::jobs {

struct InspectOptions {
  io::Layout layout = io::Layout::automatic;
  bool verify = false;  ///< also read every value, in bounded memory, and throw at the first that cannot be right
  int threads = 0;
};

/// The dialect and its evidence, each layer's format, and the memory that the weights need. The checkpoint need not be
/// a whole model, and unless it is verified it may lack shards. docs/reference/reports.md lists the report's keys.
Json inspect(const std::string& path, const InspectOptions& options = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
