// What a diffusers or original folder declares about its pipeline: the index, and the schedulers' configs.
#pragma once

#include <filesystem>
#include <string>

#include "core/json.h"
#include "models/h3/schedule.h"

namespace halfbyte::jobs {

bool has_pipeline_index(const std::filesystem::path& folder);

/// A folder without an index declares nothing.
class PipelineIndex {
 public:
  /// Throws if the index is that of another pipeline than H3's for video.
  explicit PipelineIndex(std::filesystem::path root);

  bool exists() const { return !index_.is_null(); }
  bool has(std::string_view component) const { return !index_[component].is_null(); }
  /// An index names a Hub repository for each component even in a local copy, so only its `subfolder` counts.
  std::filesystem::path folder_of(std::string_view component) const;
  bool is_for_references() const;

  models::h3::Shifts shifts() const;
  /// Why no sampler of ours is the one that the schedulers declare, or nothing.
  std::string scheduler_fault() const;
  /// A positive whole number among the pipeline's own settings.
  int64_t size(std::string_view key, int64_t usual) const;

 private:
  Json scheduler(std::string_view component) const;

  std::filesystem::path root_;
  Json index_;
};

}  // namespace halfbyte::jobs
