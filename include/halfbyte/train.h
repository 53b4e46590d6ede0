#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "halfbyte/error.h"
#include "halfbyte/load_options.h"

namespace halfbyte {

/// The flags of `train --probe`.
struct TrainingProbeOptions {
  std::string output{};            ///< a folder for the adapter and the report; empty to write nothing
  std::optional<int64_t> block{};  ///< by default the first that the checkpoint holds
  uint64_t seed = 0;
};

struct TrainingProbeResult {
  bool passed = false;
  std::string report{};  ///< the JSON object that `halfbyte train --probe --json` prints
};

/// Trains a small LoRA on one block of an H3 denoiser for two steps, and checks its gradients. Bad input throws
/// `Error`.
TrainingProbeResult probe_training(const std::string& model, const LoadOptions& options = {},
                                   const TrainingProbeOptions& probe = {});

}  // namespace halfbyte
