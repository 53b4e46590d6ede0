// What a language model's linear layers read over a text.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/progress.h"
#include "io/checkpoint.h"

namespace halfbyte::jobs {

struct CalibrationText {
  std::vector<int32_t> ids{};
  std::optional<int32_t> opening_id{};  ///< stands for each window's first token, for models that expect one
  std::optional<std::string> device{};  ///< that runs the model
};

class Calibration {
 public:
  Calibration() = default;
  /// Runs the model in w4a16, in windows of at most 2048 tokens, and lets go of it again.
  Calibration(const io::Checkpoint& checkpoint, const CalibrationText& text, int threads, const Progress& progress);

  /// The moments of the input of the GEMM that computes `stage`, as `learn_rotation` takes them; absent if it was not
  /// seen.
  Tensor moments(const std::string& stage) const;

 private:
  std::map<std::string, Tensor> by_stage_;
};

}  // namespace halfbyte::jobs
