#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/progress.h"
#include "io/checkpoint.h"

namespace halfbyte::jobs {

struct Target {
  Format format;  ///< dense for bf16
  bool rotated = false;
};

inline constexpr auto kTargets = {Target{Format::nvfp4}, Target{Format::mxfp4}, Target{Format::mxfp4, true},
                                  Target{Format::dense}};

std::string_view name_of(Target target);
Target parse_target(std::string_view text);

/// What a model is calibrated on.
struct CalibrationText {
  std::vector<int32_t> ids{};                   ///< the user's
  std::optional<int32_t> opening_id{};          ///< stands for each window's first token, for models that expect one
  std::optional<std::string> device{};          ///< that runs the model
  std::vector<std::vector<int32_t>> openers{};  ///< beginnings for the model to go on from
  std::string prompt{};                         ///< for H3, the path of the user's text embeddings
  int64_t tokens = 0;                           ///< in all; 0 to suit the model's width
};

struct ConvertOptions {
  /// nvfp4, mxfp4, or dense for bf16. Without it, a quantised model keeps its formats and a dense one becomes NVFP4.
  std::optional<Format> format{};
  /// Without it: the source's, if that can be written; ComfyUI's for a model with no config; else compressed-tensors.
  std::optional<io::Dialect> dialect{};
  bool quantize_head = false;       ///< a tied head gets a matrix of its own
  bool quantize_embedding = false;  ///< a tied head shares it
  int64_t shard_bytes = 4'000'000'000;
  int threads = 0;

  /// ParoQuant, with the format MXFP4. A source's own rotations are kept unless one of the next three is given.
  bool rotated = false;
  std::string rotations{};         ///< the path of a checkpoint to borrow them from; without it they are learned
  CalibrationText calibration{};   ///< without ids or `calibrate`, they are learned on the weights' own error
  std::optional<int64_t> steps{};  ///< of learning, for each layer

  std::optional<std::string> qkv_order{};  ///< of an H3 source; without it, from the evidence

  bool calibrate = false;
  bool stores_input_scales = true;  ///< of NVFP4 layers that are calibrated

  /// With ParoQuant, a text alone only learns the rotations.
  bool calibrates() const {
    return calibrate || (!rotated && (!calibration.ids.empty() || !calibration.prompt.empty()));
  }
  void set_target(Target target) {
    format = target.format;
    rotated = target.rotated;
  }
  bool learns_on_text_alone() const { return !calibrates() && !calibration.ids.empty(); }
  bool asks_for_new_rotations() const { return !rotations.empty() || steps || learns_on_text_alone(); }
};

/// Writes `source` anew, a band of rows at a time, to a folder that appears whole or not at all. An `output` that ends
/// in ".safetensors" is a single file, which ComfyUI's dialect and bf16 allow. docs/reference/reports.md has the
/// report's keys.
Json convert(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options = {},
             const Progress& progress = {});

}  // namespace halfbyte::jobs
