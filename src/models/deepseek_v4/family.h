// DeepSeek-V4: compressed sparse attention and a mixture of experts in every layer, joined by hyper-connections.
#pragma once

#include "models/deepseek_v4/config.h"
#include "models/family.h"
#include "nn/moe.h"

namespace halfbyte::models::deepseek_v4 {

/// Names are DeepSeek's own.
nn::TensorTable tensors_of(const Config& config);
nn::TensorTable tensors_in(const io::Checkpoint& checkpoint);
/// What transformers calls the tensor or layer that DeepSeek calls `name`.
std::string transformers_name(std::string_view name);

std::unique_ptr<LanguageModel> load(const nn::Loader& loader, const ModelPart& part);
/// `plan_expert_cache` for its routed experts.
std::shared_ptr<nn::ExpertCache> make_expert_cache(const nn::Loader& loader, const Config& config,
                                                   const ModelPart& part);
/// `loader` stands under "layers.N.ffn.".
nn::Moe load_moe(const nn::Loader& loader, const Config& config, const LayerConfig& layer,
                 const std::shared_ptr<nn::ExpertCache>& cache);

StageTable stages();
std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request);

std::vector<Preset> presets();
/// In NVFP4 and bf16 it has transformers' names. MXFP4 gives DeepSeek's own dialect, with FP8 outside the experts.
SynthModel describe_deepseek_v4(const Json& config, const PresetOptions& options = {});

}  // namespace halfbyte::models::deepseek_v4
