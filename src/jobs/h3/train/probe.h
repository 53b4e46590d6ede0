// The bounded check that a GPU and a checkpoint can train: two steps of a small LoRA on one block.
#pragma once

#include <optional>
#include <string>

#include "core/progress.h"
#include "io/checkpoint.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

struct ProbeRequest {
  std::string output;              ///< a folder for the adapter and `report.json`; nothing is written if it is empty
  std::optional<int64_t> block{};  ///< by default the first that the checkpoint holds
  uint64_t seed = 0;
};

struct ProbeReport {
  bool passed = false;  ///< every gradient was finite, not zero and near the reference; otherwise "failure" says why
  Json json{};
};

/// The adapter is written only if the probe passed.
ProbeReport probe_training(const io::Checkpoint& checkpoint, const LoadOptions& asked, const ProbeRequest& request,
                           const Progress& progress = {});

}  // namespace halfbyte::jobs
