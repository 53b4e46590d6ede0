#pragma once

#include <string>
#include <utility>
#include <vector>

namespace halfbyte::io {

/// A model.safetensors.index.json.
struct ShardIndex {
  /// Refuses a shard outside the index's folder.
  explicit ShardIndex(std::string file);

  std::string path;
  std::vector<std::string> shards;                     ///< relative to that folder, each once
  std::vector<std::pair<std::string, size_t>> places;  ///< each tensor, with its number in `shards`
};

}  // namespace halfbyte::io
