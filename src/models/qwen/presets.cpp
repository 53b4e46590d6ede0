#include "models/qwen/family.h"

namespace halfbyte::models::qwen {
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

Json qwen3_5_config(const Qwen35Sizes& sizes, int64_t layers) {
  Json::Array types;
  for (int64_t layer = 0; layer < layers; ++layer)
    types.emplace_back(layer % 4 == 3 ? "full_attention" : "linear_attention");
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
                                 {"head_dim", 256},
                                 {"linear_num_key_heads", sizes.delta_key_heads},
                                 {"linear_num_value_heads", sizes.delta_value_heads},
                                 {"linear_key_head_dim", 128},
                                 {"linear_value_head_dim", 128},
                                 {"linear_conv_kernel_dim", 4},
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

SynthModel describe(const Json& config, const std::string& root) {
  return {.config = config, .tensors = tensors_of(Config::read(config), root)};
}

}  // namespace

SynthModel describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers) {
  return describe(qwen3_5_config(sizes, layers), "model.language_model.");
}

std::vector<Preset> presets() {
  const auto decoder = [](const Decoder& model) {
    return [model](const PresetOptions& options) { return describe(decoder_config(model, options.layers), "model."); };
  };
  const auto hybrid = [](const Qwen35Sizes& sizes) {
    return [sizes](const PresetOptions& options) { return describe_qwen3_5(sizes, options.layers); };
  };
  return {{"llama-500m", 18, decoder({false, 1536, 4096, 12, 4, 128, 32000, true, 8192, 1e4})},
          {"smollm2-135m", 30, decoder({false, 576, 1536, 9, 3, 64, 49152, true, 8192, 1e5})},
          {"qwen3-0.6b", 28, decoder({true, 1024, 3072, 16, 8, 128, 151936, true, 40960, 1e6})},
          {"qwen3-8b", 36, decoder({true, 4096, 12288, 32, 8, 128, 151936, false, 40960, 1e6})},
          {"qwen3-32b", 64, decoder({true, 5120, 25600, 64, 8, 128, 151936, false, 40960, 1e6})},
          {"qwen-27b", 64, hybrid({5120, 17408, 24, 4, 16, 48, 248320})}};
}

}  // namespace halfbyte::models::qwen
