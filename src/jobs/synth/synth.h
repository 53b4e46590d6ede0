// Checkpoints with a real model's names and sizes and random weights, for trying a machine before a download.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/progress.h"
#include "models/family.h"

namespace halfbyte::jobs {

/// Those of every family.
std::vector<std::string_view> synth_presets();

struct SynthOptions {
  int64_t layers = 0;             ///< 0 for as many as the real model has
  Format format = Format::nvfp4;  ///< nvfp4, mxfp4, or dense for bf16
  uint64_t seed = 0;
  int threads = 0;
  int64_t experts = 0;   ///< in each layer; 0 for as many as the real model has
  bool rotated = false;  ///< ParoQuant: with MXFP4, the layers in blocks get random rotations
};

struct SynthResult {
  std::string path;
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes = 0;  ///< of the safetensors files
};

/// The same model, format and seed give the same bytes, whatever the thread count.
SynthResult synth(const models::SynthModel& model, const std::string& output, const SynthOptions& options = {},
                  const Progress& progress = {});
SynthResult synth(std::string_view preset, const std::string& output, const SynthOptions& options = {},
                  const Progress& progress = {});

}  // namespace halfbyte::jobs
