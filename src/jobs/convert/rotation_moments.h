// What a language model's linear layers read over a text, for learning rotations without `--calibrate`.
#pragma once

#include <map>
#include <string>

#include "jobs/convert/convert.h"

namespace halfbyte::jobs {

class RotationMoments {
 public:
  RotationMoments() = default;
  /// Runs the model in w4a16, in windows of at most 2048 tokens, and lets go of it again.
  RotationMoments(const io::Checkpoint& checkpoint, const CalibrationText& text, int threads, const Progress& progress);

  /// The moments of the input of the GEMM that computes `stage`, as `learn_rotation` takes them; absent if it was not
  /// seen.
  Tensor moments(const std::string& stage) const;

 private:
  std::map<std::string, Tensor> by_stage_;
};

}  // namespace halfbyte::jobs
