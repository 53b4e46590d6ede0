// Llama, Mistral, Qwen and gpt-oss: pre-norm decoders with grouped-query attention, RoPE, and a SwiGLU MLP or a mixture
// of experts. Qwen3.5 gates its attention, and has a gated delta net in its place in most layers.
#pragma once

#include "models/family.h"
#include "models/qwen/config.h"

namespace halfbyte::models::qwen {

/// Names are transformers' without `root`, under which the files hold all but the head. Groups are named for stages.
/// Qwen's experts are layers of their own, except under a stored prefix that `is_stacked`.
nn::TensorTable tensors_of(const Config& config, const std::string& root,
                           const std::function<bool(const std::string& prefix)>& is_stacked = {});
nn::TensorTable tensors_in(const io::Checkpoint& checkpoint);

std::unique_ptr<LanguageModel> load(const nn::Loader& loader, const ModelPart& part);

StageTable stages(bool has_experts);
std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request);

std::vector<Preset> presets();
std::vector<Preset> moe_presets();
std::vector<Preset> gpt_oss_presets();

struct Qwen35Sizes {
  int64_t hidden;
  int64_t intermediate;
  int64_t query_heads;
  int64_t key_heads;
  int64_t delta_key_heads;
  int64_t delta_value_heads;
  int64_t vocabulary;
};

/// Qwen3.5's text model under its multimodal names, with its draft head. Every fourth layer has attention, and the
/// others a delta net.
SynthModel describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers);

}  // namespace halfbyte::models::qwen
