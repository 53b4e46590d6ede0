#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/json.h"
#include "kernels/delta_net.h"

namespace halfbyte::models::qwen {

/// Channel pair i turns by position * frequencies[i], and is then scaled by `amplitude`.
struct Rope {
  std::vector<float> frequencies;
  float amplitude = 1;
  int64_t max_positions = 0;  ///< the config's, or more where YaRN stretches the model
};

/// RoPE from either spelling of a config: `rope_parameters`, or `rope_theta` with `rope_scaling`.
/// Knows the kinds `default`, `llama3` and `yarn`, and refuses the others. If `is_partial`, it turns the first
/// `partial_rotary_factor` of a head, a quarter by default. Text has one position on all axes, so `mrope_*` is ignored.
Rope read_rope(const Json& config, int64_t head_dim, int64_t max_positions, bool is_partial = false);

/// The mixture of experts that takes the MLP's place in some layers.
struct Experts {
  std::vector<bool> in_layer;  ///< empty in a dense model
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t intermediate = 0;
  int64_t shared_intermediate = 0;  ///< 0 without a shared expert
  bool renormalizes = true;
  /// gpt-oss's experts have biases, alternate their gates and values, and clamp them.
  bool is_gpt_oss = false;
  float swiglu_limit = 0;
  float swiglu_alpha = 0;
};

/// The sizes and switches of any model that has Llama's skeleton.
struct Config {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  float eps = 0;
  bool head_norms = false;       ///< each head of q and k is normalised before RoPE
  bool gated_attention = false;  ///< q_proj also gives a gate for each channel of the result
  float gain_offset = 0;         ///< added to a norm's weight
  bool attention_bias = false;
  bool qkv_bias = false;  ///< even without `attention_bias`, which also covers o_proj
  bool sinks = false;
  bool mlp_bias = false;
  bool tied = false;             ///< the head is the embedding matrix
  std::vector<int64_t> windows;  ///< for each layer, the positions that it looks over; 0 for all
  Rope rope;
  std::vector<int64_t> delta_layers;  ///< those with a delta net in place of attention, in order
  DeltaNetSizes delta;
  Experts experts;

  bool has_experts(int64_t layer) const { return !experts.in_layer.empty() && experts.in_layer.at(layer); }
  bool is_delta_layer(int64_t layer) const { return std::ranges::binary_search(delta_layers, layer); }
  int64_t layers() const { return static_cast<int64_t>(windows.size()); }
  /// The model that consists of only these layers.
  Config with_layers(const std::vector<int64_t>& numbers) const;

  /// Reads and checks a `config.json`, with transformers' defaults for what it leaves out. A multimodal model's
  /// gives its text model.
  static Config read(const Json& whole);
};

}  // namespace halfbyte::models::qwen
