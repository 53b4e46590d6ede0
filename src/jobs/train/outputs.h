#pragma once

#include <string>

#include "core/json.h"
#include "models/h3/trained_lora.h"

namespace halfbyte::jobs {

/// In the metadata of a probe's LoRA.
constexpr const char* kProbeMark = "halfbyte.probe";

/// The files of a training run's folder.
class TrainOutputs {
 public:
  explicit TrainOutputs(std::string folder) : folder_(std::move(folder)) {}

  std::string state() const { return folder_ + "/state.safetensors"; }
  std::string report() const { return folder_ + "/report.json"; }

  bool has_state() const;
  /// Throws if the folder cannot be written, or holds a run or a LoRA other than a probe's.
  void require_fresh() const;
  /// Writes both exports, and returns their paths as `comfyui` and `diffusers`.
  Json write_lora(const models::h3::TrainedLora& trained, const io::Metadata& metadata) const;

 private:
  std::string lora() const { return folder_ + "/lora.safetensors"; }

  std::string folder_;
};

}  // namespace halfbyte::jobs
