#include "jobs/h3/train/outputs.h"

#include <charconv>
#include <filesystem>

#include "core/error.h"
#include "io/staging.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {
namespace {

constexpr std::string_view kWouldReplace = " would be replaced: move it, or choose another folder";

/// The value of `mark` in the LoRA at `path`. Nothing if there is no file or a probe's, and an error for any other.
std::optional<std::string> mark_of(const std::string& path, const char* mark) {
  if (!io::path_exists(path)) return std::nullopt;
  const io::Metadata metadata = io::SafetensorsFile(path).metadata();
  if (metadata.contains(kProbeMark)) return std::nullopt;
  require(metadata.contains(mark), path, kWouldReplace);
  return metadata.at(mark);
}

}  // namespace

bool TrainOutputs::has_state() const { return io::path_exists(state()); }

void TrainOutputs::require_fresh() const {
  require(!has_state(), folder_, " holds a training run: continue it with --resume, or choose another folder");
  for (const std::string& path : {lora(), diffusers_lora()}) mark_of(path, kProbeMark);
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder_ + "/steps", absent)) {
    require(!entry.path().filename().string().starts_with("lora-"), entry.path().string(),
            " is of an earlier run: move it, or choose another folder");
  }
  io::require_writable(state());
}

std::optional<int64_t> TrainOutputs::exported_steps() const {
  mark_of(diffusers_lora(), kStepsMark);
  const std::optional<std::string> text = mark_of(lora(), kStepsMark);
  if (!text) return std::nullopt;
  int64_t steps = 0;
  require(std::from_chars(text->data(), text->data() + text->size(), steps).ec == std::errc(), lora(), kWouldReplace);
  return steps;
}

Json TrainOutputs::write_lora(const models::h3::TrainedLora& trained, const io::Metadata& metadata) const {
  trained.save_for_comfyui(lora(), metadata);
  trained.save_for_diffusers(diffusers_lora(), metadata);
  return Json::Object{{"comfyui", lora()}, {"diffusers", diffusers_lora()}};
}

}  // namespace halfbyte::jobs
