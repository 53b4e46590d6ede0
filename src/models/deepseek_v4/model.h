// DeepSeek-V4: compressed sparse attention and a mixture of experts in every layer, joined by hyper-connections.
//
// Stages, in order: "input_ids", "embedded", "streams" [rows, streams, hidden]; under "layers.N.": "attn_in", those of
// `Attention`, "moe_in", those of `Moe`, "out" [rows, streams, hidden]; then "head_in" and "logits".
#pragma once

#include <memory>
#include <vector>

#include "io/checkpoint.h"
#include "models/language_model.h"

namespace halfbyte::models::deepseek_v4 {

bool is_deepseek_v4(const io::Checkpoint& checkpoint);

/// The model on the context's device. Routed experts that fit neither `max_memory_bytes` nor the device stream.
std::unique_ptr<LanguageModel> load(Context& ctx, const io::Checkpoint& checkpoint, const Progress& progress = {});

/// The parts of a model around its layers.
struct Ends {
  bool embedding = false;
  bool head = false;  ///< with the last hyper-connection and norm
};

/// What a checkpoint holds that may lack some of its shards.
struct Holdings {
  Ends ends;
  std::vector<int64_t> layers;
};

Holdings holdings_of(Context& ctx, const io::Checkpoint& checkpoint);

/// Layer `index` as a model of one layer, whose experts stream. Without the embedding "embedded" is zeros, for the
/// caller to replace; without the head it has no `logits`.
std::unique_ptr<LanguageModel> load_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index, Ends ends);

}  // namespace halfbyte::models::deepseek_v4
