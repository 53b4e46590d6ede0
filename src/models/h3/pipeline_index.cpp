#include "models/h3/pipeline_index.h"

#include <algorithm>
#include <array>

#include "io/limits.h"
#include "io/tensor_files.h"
#include "models/settings.h"

namespace halfbyte::models::h3 {
namespace {

namespace fs = std::filesystem;

constexpr std::array kIndexes{"modular_model_index.json", "model_index.json"};
constexpr const char* kScheduler = "MiniMaxH3Scheduler";

}  // namespace

bool has_pipeline_index(const fs::path& folder) {
  return std::ranges::any_of(kIndexes, [&](const char* name) { return io::path_exists(folder / name); });
}

PipelineIndex::PipelineIndex(fs::path root) : root_(std::move(root)) {
  for (const char* name : kIndexes) {
    if (!own_.is_null() || !io::path_exists(root_ / name)) continue;
    own_path_ = root_ / name;
    const Json index = Json::read_file(own_path_);
    own_ = index["_minimax_h3"];
    if (!exists()) index_ = index;
  }
}

// Only the class's name tells it, since H3's image model has the same tensors.
void PipelineIndex::require_video() const {
  const Json& name = index_["_class_name"];
  require(!name.is_string() || !name.string().starts_with("MiniMaxH3Image"), name.where(),
          " names H3's pipeline for images, and only the one for video is supported");
}

fs::path PipelineIndex::folder_of(std::string_view component) const {
  const Json& entry = index_[component];
  std::string name(component);
  if (entry.is_array() && entry.array().size() > 2) name = entry.array()[2]["subfolder"].string_or(name);
  require(name.empty() || io::stays_in_folder(name), entry.where(), " names '", name,
          "', which is not a path inside its folder");
  return root_ / name;
}

bool PipelineIndex::is_for_references() const {
  const Json& partition = own_["partition"];
  return partition.is_string() && (partition.string() == "ref2va" || partition.string() == "Ref2VA");
}

Json PipelineIndex::scheduler(std::string_view component) const {
  const fs::path config = folder_of(component) / "scheduler_config.json";
  return exists() && io::path_exists(config) ? Json::read_file(config) : Json();
}

std::optional<double> PipelineIndex::shift(std::string_view component, std::string_view stream) const {
  for (const Json& value : {scheduler(component)["shift"], own_["sigma_shift_scales"][stream]}) {
    if (!value.is_null()) return value.number();
  }
  return {};
}

// `euler_update_form` changes only rounding, and `shift_provided_sigmas` only how diffusers reads a caller's list.
std::string PipelineIndex::unsupported_scheduler() const {
  for (const char* component : {"scheduler", "audio_scheduler"}) {
    const Json config = scheduler(component);
    if (const Json& name = config["_class_name"]; name.string_or(kScheduler) != kScheduler)
      return cat(name.where(), " is '", name.string(), "', but only ", kScheduler, " is supported");
    for (const char* key : {"stochastic_sampling", "use_dynamic_shifting"}) {
      if (config[key].boolean_or(false)) return cat(config[key].where(), " is true, which is not supported");
    }
  }
  return "";
}

int64_t PipelineIndex::size(std::string_view key, int64_t usual) const {
  return has(key) ? size_setting(index_[key], INT32_MAX) : usual;
}

}  // namespace halfbyte::models::h3
