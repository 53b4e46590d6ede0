// Llama, Qwen3 and Qwen3.5: pre-norm decoders with grouped-query attention, RoPE and a SwiGLU MLP. Qwen3.5 gates its
// attention, and has a gated delta net in its place in most layers.
//
// Stages, in order: "embedded"; under "layers.N.": "norm1", the mixer's, "attention_out", "norm2", "fc1", "activated",
// "fc2", "out"; then "norm" and "logits". Attention has "qkv", "q", "k" (both after RoPE) and "attention"; in Qwen3.5
// "qkv" is [q | gate | k | v], and "gated" follows. A delta net has "qkvz", "delta" and "gated".
#pragma once

#include <memory>

#include "io/checkpoint.h"
#include "models/language_model.h"
#include "models/qwen/adapters.h"

namespace halfbyte::models::qwen {

bool is_llama(const io::Checkpoint& checkpoint);
bool is_qwen3(const io::Checkpoint& checkpoint);
bool is_qwen3_5(const io::Checkpoint& checkpoint);

/// The model on the context's device, with the recipes of its precision.
std::unique_ptr<LanguageModel> load(Context& ctx, const io::Checkpoint& checkpoint, const Progress& progress = {});

/// The same with LoRAs, each of whose modules must belong to a linear layer.
std::unique_ptr<LanguageModel> load_adapted(Context& ctx, const io::Checkpoint& checkpoint, Adapters adapters,
                                            const Progress& progress);

/// Layer `index` as a model of one layer, read from its own tensors alone. Its only token id is 0, so the caller
/// replaces "embedded"; it has no `logits`.
std::unique_ptr<LanguageModel> load_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index);

}  // namespace halfbyte::models::qwen
