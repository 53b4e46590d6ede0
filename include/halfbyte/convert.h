#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "halfbyte/error.h"

namespace halfbyte {

/// What to write, in the words of the `convert` command's flags. An empty string takes the command's default.
struct ConvertOptions {
  std::string to{};       ///< "nvfp4", "mxfp4", "paro-mxfp4" or "bf16"
  std::string dialect{};  ///< "modelopt", "compressed-tensors", "comfy" or "quark"
  std::string layout{};   ///< settles a source whose tensors fit several dialects
  bool quantize_head = false;
  bool quantize_embedding = false;
  int threads = 0;  ///< 0 for every core
  /// For "paro-mxfp4": a ParoQuant checkpoint to borrow the rotations from, or else token ids to learn them on.
  std::string rotations{};
  std::vector<int32_t> calibration{};
  std::string qkv_order{};  ///< "banded" or "interleaved", for an H3 source whose order is in doubt
  /// Rounds so as to keep the model's output, on text or clips that the model makes itself. For "nvfp4" and "mxfp4",
  /// `calibration` turns this on too, and is mixed in.
  bool calibrate = false;
  int64_t calibration_tokens = 0;  ///< in all; 0 to suit the model's width
  std::string device{};            ///< that calibrates
};

struct ConvertResult {
  std::string report{};  ///< the JSON object that `halfbyte convert --json` prints
};

/// Quantises the checkpoint `model`, or changes its dialect. `output` appears whole or not at all.
/// Bad input throws `Error`.
ConvertResult convert(const std::string& model, const std::string& output, const ConvertOptions& options = {});

}  // namespace halfbyte
