// Llama, Qwen3 and Qwen3.5: pre-norm decoders with grouped-query attention, RoPE and a SwiGLU MLP. Qwen3.5 gates its
// attention, and has a gated delta net in its place in most layers.
//
// Stages, in order: "embedded"; under "layers.N.": "norm1", the mixer's, "attention_out", "norm2", "fc1", "activated",
// "fc2", "out"; then "norm" and "logits". Attention has "qkv", "q", "k" (both after RoPE) and "attention"; in Qwen3.5
// "qkv" is [q | gate | k | v], and "gated" follows. A delta net has "qkvz", "delta" and "gated".
#pragma once

#include "models/family.h"
#include "models/qwen/config.h"

namespace halfbyte::models::qwen {

/// Names are transformers' without `root`, under which the files hold all but the head. Groups are named for stages.
nn::TensorTable tensors_of(const Config& config, const std::string& root);
nn::TensorTable tensors_in(const io::Checkpoint& checkpoint);

std::unique_ptr<LanguageModel> load(const nn::Loader& loader, const ModelPart& part);

std::vector<Preset> presets();

struct Qwen35Sizes {
  int64_t hidden;
  int64_t intermediate;
  int64_t query_heads;
  int64_t key_heads;
  int64_t delta_key_heads;
  int64_t delta_value_heads;
  int64_t vocabulary;
};

/// Qwen3.5's text model under its multimodal names. Every fourth layer has attention, and the others a delta net.
SynthModel describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers);

}  // namespace halfbyte::models::qwen
