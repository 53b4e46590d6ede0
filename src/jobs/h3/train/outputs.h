#pragma once

#include <optional>
#include <string>

#include "core/json.h"
#include "models/h3/trained_lora.h"

namespace halfbyte::jobs {

/// In the metadata of a probe's LoRA.
constexpr const char* kProbeMark = "halfbyte.probe";
/// In the metadata of a run's LoRA: the steps done.
constexpr const char* kStepsMark = "halfbyte.steps";

/// The files of a training run's folder.
class TrainOutputs {
 public:
  explicit TrainOutputs(std::string folder) : folder_(std::move(folder)) {}

  std::string state() const { return folder_ + "/state.safetensors"; }
  std::string report() const { return folder_ + "/report.json"; }

  bool has_state() const;
  /// Throws if the folder cannot be written, or holds a run or any LoRA other than a probe's.
  void require_fresh() const;
  /// Throws if an export's place holds a LoRA that no run wrote. Returns the steps of the one for ComfyUI, if any.
  std::optional<int64_t> exported_steps() const;
  /// Writes both exports, and returns their paths as `comfyui` and `diffusers`.
  Json write_lora(const models::h3::TrainedLora& trained, const io::Metadata& metadata) const;

 private:
  std::string lora() const { return folder_ + "/lora.safetensors"; }
  std::string diffusers_lora() const { return folder_ + "/diffusers/pytorch_lora_weights.safetensors"; }

  std::string folder_;
};

}  // namespace halfbyte::jobs
