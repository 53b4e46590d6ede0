#include <array>

#include "core/error.h"
#include "jobs/synth/deepseek.h"
#include "jobs/synth/h3.h"
#include "jobs/synth/h3_pipeline.h"
#include "jobs/synth/qwen3_5.h"
#include "jobs/synth/synth.h"

namespace halfbyte::jobs {
namespace {

struct Decoder {
  bool qwen3;
  int64_t hidden;
  int64_t intermediate;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t vocabulary;
  bool tied;
  int64_t positions;
  double rope_theta;
};

constexpr Decoder kLlama500m{false, 1536, 4096, 12, 4, 128, 32000, true, 8192, 1e4};
constexpr Decoder kSmolLm2{false, 576, 1536, 9, 3, 64, 49152, true, 8192, 1e5};
constexpr Decoder kQwen3Small{true, 1024, 3072, 16, 8, 128, 151936, true, 40960, 1e6};
constexpr Decoder kQwen3Medium{true, 4096, 12288, 32, 8, 128, 151936, false, 40960, 1e6};
constexpr Decoder kQwen3Large{true, 5120, 25600, 64, 8, 128, 151936, false, 40960, 1e6};

Json decoder_config(const Decoder& model, int64_t layers) {
  return Json::Object{{"architectures", Json::Array{model.qwen3 ? "Qwen3ForCausalLM" : "LlamaForCausalLM"}},
                      {"model_type", model.qwen3 ? "qwen3" : "llama"},
                      {"hidden_size", model.hidden},
                      {"intermediate_size", model.intermediate},
                      {"num_hidden_layers", layers},
                      {"num_attention_heads", model.heads},
                      {"num_key_value_heads", model.kv_heads},
                      {"head_dim", model.head_dim},
                      {"hidden_act", "silu"},
                      {"attention_bias", false},
                      {"vocab_size", model.vocabulary},
                      {"max_position_embeddings", model.positions},
                      {"rms_norm_eps", model.qwen3 ? 1e-6 : 1e-5},
                      {"rope_theta", model.rope_theta},
                      {"tie_word_embeddings", model.tied},
                      {"torch_dtype", "bfloat16"}};
}

void add_decoder_block(SynthInventory& inventory, const Decoder& model, const std::string& block) {
  const int64_t query = model.heads * model.head_dim;
  const int64_t key = model.kv_heads * model.head_dim;
  inventory.tensors.push_back(synth_gain(block + "input_layernorm", model.hidden));
  inventory.tensors.push_back(synth_gain(block + "post_attention_layernorm", model.hidden));
  if (model.qwen3) {
    inventory.tensors.push_back(synth_gain(block + "self_attn.q_norm", model.head_dim));
    inventory.tensors.push_back(synth_gain(block + "self_attn.k_norm", model.head_dim));
  }
  inventory.layers.push_back({block + "self_attn.q_proj", query, model.hidden});
  inventory.layers.push_back({block + "self_attn.k_proj", key, model.hidden});
  inventory.layers.push_back({block + "self_attn.v_proj", key, model.hidden});
  inventory.layers.push_back({block + "self_attn.o_proj", model.hidden, query});
  add_synth_mlp(inventory, block, model.hidden, model.intermediate);
}

template <const Decoder& kModel>
SynthInventory describe_decoder(int64_t layers) {
  SynthInventory inventory{.config = decoder_config(kModel, layers)};
  inventory.tensors.push_back(synth_table("model.embed_tokens", kModel.vocabulary, kModel.hidden));
  if (!kModel.tied) inventory.tensors.push_back(synth_table("lm_head", kModel.vocabulary, kModel.hidden));
  inventory.tensors.push_back(synth_gain("model.norm", kModel.hidden));
  for (int64_t layer = 0; layer < layers; ++layer)
    add_decoder_block(inventory, kModel, cat("model.layers.", layer, "."));
  return inventory;
}

constexpr h3::Config kRealH3{};

h3::Config with_blocks(h3::Config config, int64_t blocks) {
  config.blocks = blocks;
  return config;
}

template <const h3::Config& kConfig>
SynthInventory describe_denoiser(int64_t layers) {
  return describe_h3(with_blocks(kConfig, layers));
}

template <const h3::Config& kConfig>
SynthInventory describe_fast_denoiser(int64_t layers) {
  h3::Config config = with_blocks(kConfig, layers);
  config.has_gates = true;
  return describe_h3(config);
}

template <const h3::Config& kConfig>
SynthInventory describe_denoiser_lora(int64_t layers) {
  constexpr int64_t kRank = 64;
  return describe_h3_lora(with_blocks(kConfig, layers), kRank);
}

}  // namespace

std::span<const SynthPreset> synth_presets() {
  static constexpr std::array kPresets{
      SynthPreset{"llama-500m", 18, describe_decoder<kLlama500m>},
      SynthPreset{"smollm2-135m", 30, describe_decoder<kSmolLm2>},
      SynthPreset{"qwen3-0.6b", 28, describe_decoder<kQwen3Small>},
      SynthPreset{"qwen3-8b", 36, describe_decoder<kQwen3Medium>},
      SynthPreset{"qwen3-32b", 64, describe_decoder<kQwen3Large>},
      SynthPreset{"qwen-27b", 64, [](int64_t layers) { return describe_qwen3_5(kQwen27b, layers); }},
      SynthPreset{"deepseek-v4-flash", 43, nullptr, describe_deepseek_v4_flash},
      SynthPreset{"deepseek-v4-pro", 61, nullptr, describe_deepseek_v4_pro},
      SynthPreset{"h3", kRealH3.blocks, describe_denoiser<kRealH3>},
      SynthPreset{"h3-lora", kRealH3.blocks, describe_denoiser_lora<kRealH3>},
      SynthPreset{"h3-tiny", kTinyH3.blocks, describe_denoiser<kTinyH3>},
      SynthPreset{"h3-tiny-lora", kTinyH3.blocks, describe_denoiser_lora<kTinyH3>},
      SynthPreset{"h3-fast", kRealH3.blocks, describe_fast_denoiser<kRealH3>},
      SynthPreset{"h3-tiny-fast", kTinyH3.blocks, describe_fast_denoiser<kTinyH3>},
      SynthPreset{"h3-pipeline", kRealH3.blocks, nullptr, nullptr, synth_h3_pipeline},
      SynthPreset{"h3-pipeline-tiny", kTinyH3.blocks, nullptr, nullptr, synth_tiny_h3_pipeline},
  };
  return kPresets;
}

}  // namespace halfbyte::jobs
