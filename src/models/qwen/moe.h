// The mixtures of experts of Qwen and gpt-oss. Names and loaders stand under "layers.N.mlp.".
#pragma once

#include "models/qwen/config.h"
#include "models/routed_experts.h"

namespace halfbyte::models::qwen {

/// True if the experts under the stored name `prefix` are two stacks, and not layers of their own.
bool has_stacks(const io::Checkpoint& checkpoint, const std::string& prefix);
/// gpt-oss's are always stacked.
nn::TensorTable moe_tensors(const Config& config, bool is_stacked);

/// `plan_expert_cache` for a loader of the whole table.
std::shared_ptr<nn::ExpertCache> make_expert_cache(const nn::Loader& loader, const Config& config,
                                                   const ModelPart& part);
nn::Moe load_moe(const nn::Loader& loader, const Config& config, const std::shared_ptr<nn::ExpertCache>& cache);

}  // namespace halfbyte::models::qwen
