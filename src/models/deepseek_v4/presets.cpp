#include <algorithm>

#include "core/random.h"
#include "models/deepseek_v4/family.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

constexpr int64_t kHcaRatio = 128;
constexpr int64_t kFp8Block = 128;
constexpr int64_t kExpertsPerToken = 6;

/// What differs between the two models.
struct Release {
  int64_t hidden;
  int64_t heads;
  int64_t query_rank;
  int64_t output_groups;
  int64_t index_topk;
  int64_t experts;
  int64_t intermediate;
  double routed_scale;
  int64_t first_ratio;  ///< of layers 0 and 1
};

constexpr Release kPro{7168, 128, 1536, 16, 1024, 384, 3072, 2.5, kHcaRatio};
constexpr Release kFlash{4096, 64, 1024, 8, 512, 256, 2048, 1.5, 0};

Json write_config(const Release& release, int64_t layers, int64_t experts) {
  Json::Array ratios;
  for (int64_t layer = 0; layer < layers; ++layer)
    ratios.emplace_back(layer < 2 ? release.first_ratio : layer % 2 == 0 ? kCsaRatio : kHcaRatio);
  const Json::Object yarn{{"type", "yarn"},
                          {"factor", 16},
                          {"original_max_position_embeddings", 65536},
                          {"beta_fast", 32},
                          {"beta_slow", 1}};
  return Json::Object{{"architectures", Json::Array{"DeepseekV4ForCausalLM"}},
                      {"model_type", "deepseek_v4"},
                      {"vocab_size", 129280},
                      {"hidden_size", release.hidden},
                      {"num_hidden_layers", layers},
                      {"num_attention_heads", release.heads},
                      {"num_key_value_heads", 1},
                      {"head_dim", 512},
                      {"qk_rope_head_dim", 64},
                      {"q_lora_rank", release.query_rank},
                      {"o_groups", release.output_groups},
                      {"o_lora_rank", 1024},
                      {"sliding_window", 128},
                      {"compress_ratios", ratios},
                      {"index_n_heads", 64},
                      {"index_head_dim", 128},
                      {"index_topk", release.index_topk},
                      {"rope_theta", 10000},
                      {"compress_rope_theta", 160000},
                      {"rope_scaling", yarn},
                      {"max_position_embeddings", 1048576},
                      {"n_routed_experts", experts},
                      {"n_shared_experts", 1},
                      {"num_experts_per_tok", std::min(kExpertsPerToken, experts)},
                      {"num_hash_layers", 3},
                      {"moe_intermediate_size", release.intermediate},
                      {"routed_scaling_factor", release.routed_scale},
                      {"scoring_func", "sqrtsoftplus"},
                      {"swiglu_limit", 10.0},
                      {"hc_mult", 4},
                      {"hc_sinkhorn_iters", 20},
                      {"hc_eps", 1e-6},
                      {"rms_norm_eps", 1e-6},
                      {"bos_token_id", 0},
                      {"eos_token_id", 1},
                      {"tie_word_embeddings", false},
                      {"torch_dtype", "bfloat16"}};
}

/// Different experts for each token.
Tensor hash_table(const Config& config, const Random& random) {
  Tensor table = Tensor::empty({config.vocabulary, config.experts_per_token}, DType::i64);
  uint64_t draw = 0;
  for (int64_t id = 0; id < table.rows(); ++id) {
    auto* chosen = table.row<int64_t>(id);
    for (int64_t count = 0; count < table.cols();) {
      chosen[count] = static_cast<int64_t>(random.bits(draw++) % static_cast<uint64_t>(config.experts));
      if (std::find(chosen, chosen + count, chosen[count]) == chosen + count) ++count;
    }
  }
  return table;
}

/// A projection as DeepSeek's own files hold it: MXFP4 for routed experts, bf16 for compressors, and else FP8.
nn::TensorTable official_tensors(nn::TensorSpec layer) {
  const std::string& name = layer.name;
  const int64_t rows = layer.shape[0];
  const int64_t cols = layer.shape[1];
  const nn::RandomInit scales{0, nn::fan_in_deviation(cols), DType::e8m0};
  if (name.find(".experts.") != std::string::npos) {
    return {nn::parameter(name + ".weight", {rows, cols / 2}, {.dtype = DType::i8}),
            nn::parameter(name + ".scale", {rows, cols / kMxBlock}, scales)};
  }
  if (name.find(".compressor.") == std::string::npos && !name.ends_with("weights_proj")) {
    // The scales suit E2M1's codes, so the E4M3 ones are given the same size.
    return {nn::parameter(name + ".weight", {rows, cols}, {0, nn::kFp4CodeDeviation, DType::e4m3}),
            nn::parameter(name + ".scale", {ceil_div(rows, kFp8Block), cols / kFp8Block}, scales)};
  }
  layer.role = nn::TensorRole::dense;
  return {layer};
}

}  // namespace

SynthModel describe_deepseek_v4(const Json& json, const PresetOptions& options) {
  constexpr std::string_view kHashTable = "gate.tid2eid";
  const Config config = Config::read(json);
  const bool is_official = options.format == Format::mxfp4;
  SynthModel model{.dialect = is_official ? io::Dialect::deepseek : io::Dialect::modelopt, .config = json};
  for (nn::TensorSpec& spec : tensors_of(config)) {
    if (spec.name.ends_with(kHashTable))
      spec.init.values =
          hash_table(config, Random(options.seed).fork(spec.name.substr(0, spec.name.size() - kHashTable.size())));
    if (!is_official) spec.stored = transformers_name(spec.name);
    if (!is_official && spec.name.ends_with("wo_a")) spec.role = nn::TensorRole::dense;
    const bool is_raw = is_official && spec.role == nn::TensorRole::projection;
    nn::append(model.tensors, "", is_raw ? official_tensors(spec) : nn::TensorTable{spec});
  }
  if (!is_official) return model;
  model.config.set("expert_dtype", "fp4");
  model.config.set("quantization_config", Json::Object{{"quant_method", "fp8"},
                                                       {"fmt", "e4m3"},
                                                       {"scale_fmt", "ue8m0"},
                                                       {"weight_block_size", Json::Array{kFp8Block, kFp8Block}},
                                                       {"activation_scheme", "dynamic"}});
  return model;
}

std::vector<Preset> presets() {
  const auto describe = [](const Release& release) {
    return [release](const PresetOptions& options) {
      return describe_deepseek_v4(write_config(release, options.layers, options.experts), options);
    };
  };
  return {{"deepseek-v4-flash", 43, describe(kFlash), kFlash.experts},
          {"deepseek-v4-pro", 61, describe(kPro), kPro.experts}};
}

}  // namespace halfbyte::models::deepseek_v4
