// The projections of a decoder layer as serving runtimes merge, name and shard them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/linear_weights.h"
#include "io/checkpoint.h"

namespace halfbyte::models {

/// Stored layers that read one input and run as one.
struct ModuleLayers {
  std::string name;
  std::vector<std::string> layers;

  bool splits_inputs() const;
};

/// The modules that `names` stand for: stored or merged names, with any amount of their prefix. A name without a
/// block's number means the first block that has it, or each of `blocks`. Neighbours that read one input are merged.
std::vector<ModuleLayers> find_modules(const io::Checkpoint& checkpoint, const std::vector<std::string>& names,
                                       const std::vector<int64_t>& blocks = {});

/// A rank's share of a stored layer, as vLLM takes it: by heads, with copies where ranks outnumber key heads.
LinearWeights read_share(const io::Checkpoint& checkpoint, const std::string& layer, Rank rank, ThreadPool& threads);

}  // namespace halfbyte::models
