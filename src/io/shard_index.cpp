#include "io/shard_index.h"

#include <filesystem>
#include <map>

#include "core/error.h"
#include "core/json.h"
#include "io/limits.h"

namespace halfbyte::io {

ShardIndex::ShardIndex(std::string file) : path(std::move(file)) {
  const Json index = Json::read_file(path);
  const Json::Object& weight_map = index.at("weight_map").object();
  require(std::ssize(weight_map) <= kMostTensors, path, " names more tensors than the limit of ", kMostTensors);
  std::map<std::string, size_t> by_spelling;
  std::map<std::string, size_t> by_normal_form;
  for (const auto& [tensor, shard] : weight_map) {
    const auto [spelling, is_new] = by_spelling.try_emplace(shard.string());
    if (is_new) {
      require(stays_in_folder(shard.string()), path, " names the shard '", shard.string(),
              "', which is not a path inside its folder");
      const std::string normal = std::filesystem::path(shard.string()).lexically_normal();
      spelling->second = by_normal_form.try_emplace(normal, shards.size()).first->second;
      if (spelling->second == shards.size()) shards.push_back(normal);
    }
    places.emplace_back(tensor, spelling->second);
  }
}

}  // namespace halfbyte::io
