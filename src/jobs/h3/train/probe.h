// The bounded check that a GPU and a checkpoint can train: two steps of a small LoRA on one block.
#pragma once

#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "jobs/run.h"

namespace halfbyte::jobs {

struct ProbeRequest {
  std::string output;              ///< a folder for the adapter and `report.json`; nothing is written if it is empty
  std::optional<int64_t> block{};  ///< by default the first that the checkpoint holds
  uint64_t seed = 0;
};

/// Returns the report, in which `passed` is false and `failure` says why if a gradient was zero, not finite or far
/// from the reference. The adapter is written only if it passed.
Json probe_training(const io::Checkpoint& checkpoint, const Choices& choices, const ProbeRequest& request,
                    const Progress& progress = {});

}  // namespace halfbyte::jobs
