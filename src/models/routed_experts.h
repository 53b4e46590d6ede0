// Any family's routed experts, and how many of them stay on the device.
#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

#include "models/language_model.h"
#include "nn/moe.h"

namespace halfbyte::models {

/// Entries of a loader's table: layers of single experts, or stacks.
using ExpertSpecs = std::vector<const nn::TensorSpec*>;

/// "experts.E.`part`" under `loader`, with all `parts` of each expert in turn.
ExpertSpecs expert_specs(const nn::Loader& loader, int64_t experts, std::initializer_list<const char*> parts);

/// The cache that `routed`, all the routed experts of `part`, stream through, or null if they stay on the device. They
/// stream if they fit neither `max_memory_bytes` nor the device, and always in a part of the model. Throws, with a size
/// that would do, if no expert has room.
std::shared_ptr<nn::ExpertCache> plan_expert_cache(const nn::Loader& loader, const ExpertSpecs& routed,
                                                   const ModelPart& part);

/// `specs` and `parts` are as in `nn::describe_experts`.
nn::ExpertLinear load_experts(const nn::Loader& loader, const ExpertSpecs& specs, int64_t parts,
                              const std::shared_ptr<nn::ExpertCache>& cache);

}  // namespace halfbyte::models
