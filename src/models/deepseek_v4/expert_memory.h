// How much of the routed experts stays on the device, decided from the checkpoint's headers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/expert_cache.h"

namespace halfbyte::models::deepseek_v4 {

/// The cache that the `routed` layers stream through, or null if they fit both `max_memory_bytes` and the device.
/// Throws, with a size that would do, if the other weights leave no room for an expert.
std::shared_ptr<nn::ExpertCache> plan_expert_cache(const Context& ctx, const io::Checkpoint& checkpoint,
                                                   const std::vector<std::string>& routed);

/// A cache of a few experts, for a model that runs only a few times.
std::shared_ptr<nn::ExpertCache> small_expert_cache(const Context& ctx, const io::Checkpoint& checkpoint,
                                                    const std::vector<std::string>& routed);

}  // namespace halfbyte::models::deepseek_v4
