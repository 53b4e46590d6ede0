#include "jobs/synth/qwen3_5.h"

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kHeadDim = 256;
constexpr int64_t kDeltaHeadDim = 128;
constexpr int64_t kTaps = 4;
constexpr int64_t kAttentionInterval = 4;
constexpr const char* kRoot = "model.language_model.";

bool has_attention(int64_t layer) { return (layer + 1) % kAttentionInterval == 0; }

Json config_of(const Qwen35Sizes& sizes, int64_t layers) {
  Json::Array types;
  for (int64_t layer = 0; layer < layers; ++layer)
    types.emplace_back(has_attention(layer) ? "full_attention" : "linear_attention");
  const Json rope = Json::Object{{"rope_type", "default"},
                                 {"rope_theta", 1e7},
                                 {"partial_rotary_factor", 0.25},
                                 {"mrope_interleaved", true},
                                 {"mrope_section", Json::Array{11, 11, 10}}};
  const Json text = Json::Object{{"model_type", "qwen3_5_text"},
                                 {"hidden_size", sizes.hidden},
                                 {"intermediate_size", sizes.intermediate},
                                 {"num_hidden_layers", layers},
                                 {"layer_types", types},
                                 {"num_attention_heads", sizes.query_heads},
                                 {"num_key_value_heads", sizes.key_heads},
                                 {"head_dim", kHeadDim},
                                 {"linear_num_key_heads", sizes.delta_key_heads},
                                 {"linear_num_value_heads", sizes.delta_value_heads},
                                 {"linear_key_head_dim", kDeltaHeadDim},
                                 {"linear_value_head_dim", kDeltaHeadDim},
                                 {"linear_conv_kernel_dim", kTaps},
                                 {"hidden_act", "silu"},
                                 {"vocab_size", sizes.vocabulary},
                                 {"max_position_embeddings", 262144},
                                 {"rms_norm_eps", 1e-6},
                                 {"rope_parameters", rope},
                                 {"tie_word_embeddings", false},
                                 {"dtype", "bfloat16"}};
  return Json::Object{{"architectures", Json::Array{"Qwen3_5ForConditionalGeneration"}},
                      {"model_type", "qwen3_5"},
                      {"tie_word_embeddings", false},
                      {"text_config", text}};
}

SynthTensor noise(const std::string& name, const Shape& shape, float mean, float deviation) {
  return {name, shape, DType::bf16, mean, deviation};
}

SynthTensor norm(const std::string& name, int64_t size) { return synth_gain(name, size, /*mean=*/0); }

void add_attention(SynthInventory& inventory, const Qwen35Sizes& sizes, const std::string& prefix) {
  inventory.tensors.insert(inventory.tensors.end(),
                           {norm(prefix + "q_norm", kHeadDim), norm(prefix + "k_norm", kHeadDim)});
  inventory.layers.insert(inventory.layers.end(), {{prefix + "q_proj", 2 * sizes.query_heads * kHeadDim, sizes.hidden},
                                                   {prefix + "k_proj", sizes.key_heads * kHeadDim, sizes.hidden},
                                                   {prefix + "v_proj", sizes.key_heads * kHeadDim, sizes.hidden},
                                                   {prefix + "o_proj", sizes.hidden, sizes.query_heads * kHeadDim}});
}

void add_delta_net(SynthInventory& inventory, const Qwen35Sizes& sizes, const std::string& prefix) {
  const int64_t heads = sizes.delta_value_heads;
  const int64_t values = heads * kDeltaHeadDim;
  const int64_t channels = 2 * sizes.delta_key_heads * kDeltaHeadDim + values;
  const float unit = keeping_size(sizes.hidden);
  // The heads forget over a few tokens to a few hundred.
  inventory.tensors.insert(
      inventory.tensors.end(),
      {noise(prefix + "A_log", {heads}, 0, 1), noise(prefix + "dt_bias", {heads}, -4, 1),
       noise(prefix + "in_proj_a.weight", {heads, sizes.hidden}, 0, unit),
       noise(prefix + "in_proj_b.weight", {heads, sizes.hidden}, 0, unit),
       noise(prefix + "conv1d.weight", {channels, 1, kTaps}, 0, 0.5F), synth_gain(prefix + "norm", kDeltaHeadDim)});
  inventory.layers.insert(inventory.layers.end(), {{prefix + "in_proj_qkv", channels, sizes.hidden},
                                                   {prefix + "in_proj_z", values, sizes.hidden},
                                                   {prefix + "out_proj", sizes.hidden, values}});
}

}  // namespace

SynthInventory describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers) {
  SynthInventory inventory{.config = config_of(sizes, layers)};
  inventory.tensors = {synth_table(cat(kRoot, "embed_tokens"), sizes.vocabulary, sizes.hidden),
                       norm(cat(kRoot, "norm"), sizes.hidden)};
  inventory.tensors.push_back(synth_table("lm_head", sizes.vocabulary, sizes.hidden));
  for (int64_t index = 0; index < layers; ++index) {
    const std::string layer = cat(kRoot, "layers.", index, ".");
    inventory.tensors.insert(inventory.tensors.end(), {norm(layer + "input_layernorm", sizes.hidden),
                                                       norm(layer + "post_attention_layernorm", sizes.hidden)});
    if (has_attention(index)) {
      add_attention(inventory, sizes, layer + "self_attn.");
    } else {
      add_delta_net(inventory, sizes, layer + "linear_attn.");
    }
    add_synth_mlp(inventory, layer, sizes.hidden, sizes.intermediate);
  }
  return inventory;
}

}  // namespace halfbyte::jobs
