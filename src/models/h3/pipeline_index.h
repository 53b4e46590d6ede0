// What a diffusers or original folder declares about its pipeline: the index, and the schedulers' configs.
#pragma once

#include <filesystem>
#include <string>

#include "io/lora_settings.h"

namespace halfbyte::models::h3 {

bool has_pipeline_index(const std::filesystem::path& folder);

/// A folder without an index declares nothing.
class PipelineIndex {
 public:
  explicit PipelineIndex(std::filesystem::path root);

  bool exists() const { return !index_.is_null(); }
  bool has(std::string_view component) const { return !index_[component].is_null(); }
  /// An index names a Hub repository for each component even in a local copy, so only its `subfolder` counts.
  std::filesystem::path folder_of(std::string_view component) const;
  bool is_for_references() const;
  /// Throws if the index is that of H3's pipeline for images.
  void require_video() const;

  /// The entries under "_minimax_h3".
  io::LoraSettings own_settings() const { return {own_path_, "_minimax_h3", own_}; }
  /// That of the scheduler `component`, or else the index's for `stream`.
  std::optional<double> shift(std::string_view component, std::string_view stream) const;
  /// Why none of our samplers is the one that the schedulers declare; empty if one is.
  std::string unsupported_scheduler() const;
  /// A positive whole number among the pipeline's own settings.
  int64_t size(std::string_view key, int64_t usual) const;

 private:
  Json scheduler(std::string_view component) const;

  std::filesystem::path root_;
  Json index_;
  std::string own_path_;
  Json own_;
};

}  // namespace halfbyte::models::h3
