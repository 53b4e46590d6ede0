#include "jobs/h3/video/pipeline_index.h"

#include <algorithm>
#include <array>

#include "io/limits.h"
#include "io/tensor_files.h"
#include "models/settings.h"

namespace halfbyte::jobs {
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
    if (!exists() && io::path_exists(root_ / name)) index_ = Json::read_file(root_ / name);
  }
  // Forks name their classes freely, and the parts' keys tell other models. H3's image model has the same keys.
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
  const Json& partition = index_["_minimax_h3"]["partition"];
  return partition.is_string() && (partition.string() == "ref2va" || partition.string() == "Ref2VA");
}

Json PipelineIndex::scheduler(std::string_view component) const {
  const fs::path config = folder_of(component) / "scheduler_config.json";
  return exists() && io::path_exists(config) ? Json::read_file(config) : Json();
}

models::h3::Shifts PipelineIndex::shifts() const {
  const Json& scales = index_["_minimax_h3"]["sigma_shift_scales"];
  const models::h3::Shifts usual;
  return {scheduler("scheduler")["shift"].number_or(scales["video"].number_or(usual.video)),
          scheduler("audio_scheduler")["shift"].number_or(scales["audio"].number_or(usual.audio))};
}

// `euler_update_form` changes only rounding, and `shift_provided_sigmas` only how diffusers reads a caller's list.
std::string PipelineIndex::scheduler_fault() const {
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
  return has(key) ? models::size_setting(index_[key], INT32_MAX) : usual;
}

}  // namespace halfbyte::jobs
