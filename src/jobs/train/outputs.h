#pragma once

#include <string>

#include "core/json.h"
#include "models/h3/trained_lora.h"

namespace halfbyte::jobs {

/// The files of a training run's folder.
class TrainOutputs {
 public:
  explicit TrainOutputs(std::string folder) : folder_(std::move(folder)) {}

  std::string state() const { return folder_ + "/state.safetensors"; }
  std::string report() const { return folder_ + "/report.json"; }

  bool has_state() const;
  /// Throws if the folder holds a run that could be resumed, or cannot be written.
  void require_fresh() const;
  /// Writes both exports, and returns their paths as `comfyui` and `diffusers`.
  Json write_lora(const models::h3::TrainedLora& lora, const io::Metadata& metadata) const;

 private:
  std::string folder_;
};

}  // namespace halfbyte::jobs
