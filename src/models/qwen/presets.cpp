#include <algorithm>

#include "models/qwen/draft_head.h"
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
                                 {"mtp_num_hidden_layers", 1},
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

/// `config` with some keys added or replaced.
Json changed(Json config, const Json::Object& changes) {
  for (const auto& [key, value] : changes) config.set(key, value);
  return config;
}

Json with_experts(const Json& config, const char* count_key, int64_t experts, int64_t per_token) {
  return changed(config, {{count_key, experts}, {"num_experts_per_tok", std::min(per_token, experts)}});
}

Json qwen3_30b_config(const PresetOptions& options) {
  const Json dense = decoder_config({true, 2048, 6144, 32, 4, 128, 151936, false, 40960, 1e6}, options.layers);
  return changed(with_experts(dense, "num_experts", options.experts, 8),
                 {{"architectures", Json::Array{"Qwen3MoeForCausalLM"}},
                  {"model_type", "qwen3_moe"},
                  {"moe_intermediate_size", 768},
                  {"norm_topk_prob", true}});
}

Json qwen_35b_config(const PresetOptions& options) {
  const Json dense = qwen3_5_config({2048, 0, 16, 2, 16, 32, 248320}, options.layers);
  Json text = changed(
      with_experts(dense["text_config"], "num_experts", options.experts, 8),
      {{"model_type", "qwen3_5_moe_text"}, {"moe_intermediate_size", 512}, {"shared_expert_intermediate_size", 512}});
  text.erase("intermediate_size");
  return changed(dense, {{"architectures", Json::Array{"Qwen3_5MoeForConditionalGeneration"}},
                         {"model_type", "qwen3_5_moe"},
                         {"text_config", text}});
}

/// Its windows and YaRN are the defaults of the `model_type`.
Json gpt_oss_config(const PresetOptions& options) {
  const Json dense = decoder_config({false, 2880, 2880, 64, 8, 64, 201088, false, 131072, 150000}, options.layers);
  return changed(
      with_experts(dense, "num_local_experts", options.experts, 4),
      {{"architectures", Json::Array{"GptOssForCausalLM"}}, {"model_type", "gpt_oss"}, {"attention_bias", true}});
}

SynthModel describe(const Json& config, const std::string& root) {
  return {.config = config, .tensors = tensors_of(Config::read(config), root)};
}

SynthModel describe_with_draft_head(const Json& config) {
  SynthModel model = describe(config, "model.language_model.");
  nn::append(model.tensors, "", released_draft_tensors(Config::read(config)));
  return model;
}

/// In NVFP4 it has nvidia's layout: the mixers are FP8, and the head is quantised too.
SynthModel describe_qwen_35b(const PresetOptions& options) {
  SynthModel model = describe_with_draft_head(qwen_35b_config(options));
  if (options.format != Format::nvfp4) return model;
  for (nn::TensorSpec& spec : model.tensors) {
    if (spec.role == nn::TensorRole::projection && spec.name.find("_attn.") != std::string::npos)
      spec.init.dtype = DType::e4m3;
    if (spec.role == nn::TensorRole::head) spec.role = nn::TensorRole::projection;
  }
  return model;
}

}  // namespace

SynthModel describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers) {
  return describe_with_draft_head(qwen3_5_config(sizes, layers));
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

std::vector<Preset> moe_presets() {
  return {{"qwen3-30b-a3b", 48,
           [](const PresetOptions& options) { return describe(qwen3_30b_config(options), "model."); }, 128},
          {"qwen-35b-a3b", 40, describe_qwen_35b, 256}};
}

std::vector<Preset> gpt_oss_presets() {
  const auto gpt_oss = [](const PresetOptions& options) {
    SynthModel model = describe(gpt_oss_config(options), "model.");
    if (options.format == Format::mxfp4) model.dialect = io::Dialect::gpt_oss;
    return model;
  };
  return {{"gpt-oss-20b", 24, gpt_oss, 32}, {"gpt-oss-120b", 36, gpt_oss, 128}};
}

}  // namespace halfbyte::models::qwen
