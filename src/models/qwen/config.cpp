#include "models/qwen/config.h"

#include <array>

#include "core/error.h"
#include "kernels/experts.h"
#include "models/settings.h"
#include "ops/attention.h"
#include "ops/delta_net.h"

namespace halfbyte::models::qwen {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxWidth = int64_t{1} << 24;
constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxPerToken = 32;

int64_t count(const Json& value, int64_t most = kMaxWidth) { return size_setting(value, most); }

int64_t count_or(const Json& value, int64_t fallback, int64_t most = kMaxWidth) {
  return value.is_null() ? fallback : count(value, most);
}

enum class Kind : uint8_t { llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, gpt_oss };

/// A `model_type`, with what transformers takes for keys that a config leaves out. A 0 follows from other sizes.
struct Architecture {
  std::string_view type;
  Kind kind;
  int64_t key_heads;
  int64_t head_dim;
  int64_t positions;
  int64_t window;
  double eps = 1e-6;

  bool is_hybrid() const { return kind == Kind::qwen3_5 || kind == Kind::qwen3_5_moe; }
  bool is_qwen3() const { return type.starts_with("qwen3"); }
};

/// A type also stands for those that it begins, such as `qwen3_5_text` and `qwen3_vl`. The first that fits counts.
constexpr std::array<Architecture, 8> kArchitectures{{{"qwen3_5_moe", Kind::qwen3_5_moe, 2, 256, 32768, 0},
                                                      {"qwen3_5", Kind::qwen3_5, 4, 256, 32768, 0},
                                                      {"qwen3_moe", Kind::qwen3_moe, 4, 0, 32768, 4096},
                                                      {"qwen3", Kind::qwen3, 0, 128, 32768, 4096},
                                                      {"qwen2", Kind::qwen2, 0, 0, 32768, 4096},
                                                      {"mistral", Kind::mistral, 8, 0, 131072, 4096},
                                                      {"gpt_oss", Kind::gpt_oss, 8, 64, 131072, 128, 1e-5},
                                                      {"", Kind::llama, 0, 0, 2048, 0}}};

const Architecture& architecture_of(const std::string& type) {
  return *std::ranges::find_if(kArchitectures, [&](const Architecture& known) { return type.starts_with(known.type); });
}

/// 0 for none. Qwen's must be switched on. A missing size means the usual one, but a null one means none.
int64_t window_size(const Json& config, const Architecture& architecture) {
  if (architecture.type.starts_with("qwen") && !config["use_sliding_window"].boolean_or(false)) return 0;
  const Json* size = find_setting({&config}, "sliding_window");
  return size == nullptr ? architecture.window : count_or(*size, 0, INT32_MAX);
}

/// For each layer, whether `layer_types` names `other` in place of full attention.
std::vector<bool> read_layer_types(const Json& types, int64_t layers, std::string_view other) {
  require(std::ssize(types.array()) == layers, types.where(), " has ", types.array().size(), " entries for ", layers,
          " layers");
  std::vector<bool> is_other;
  for (const Json& type : types.array()) {
    is_other.push_back(type.string() == other);
    require(is_other.back() || type.string() == "full_attention", type.where(), " is '", type.string(),
            "': expected full_attention or ", other);
  }
  return is_other;
}

bool usually_slides(const Json& config, Kind kind, int64_t layer) {
  if (kind == Kind::gpt_oss) return layer % 2 == 0;
  return kind == Kind::mistral || kind == Kind::qwen3_moe || layer >= config["max_window_layers"].integer_or(28);
}

std::vector<int64_t> read_windows(const Json& config, const Architecture& architecture, int64_t layers) {
  std::vector<int64_t> windows(static_cast<size_t>(layers));
  if (architecture.window == 0) return windows;
  const int64_t window = window_size(config, architecture);
  const Json& types = config["layer_types"];
  const std::vector<bool> listed =
      types.is_null() ? std::vector<bool>() : read_layer_types(types, layers, "sliding_attention");
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (types.is_null() ? usually_slides(config, architecture.kind, layer) : listed[layer]) windows[layer] = window;
    if (types.is_null()) continue;
    const Json& type = types.array()[layer];
    require(!listed[layer] || window > 0, type.where(), " is sliding_attention, which needs ",
            architecture.type.starts_with("qwen") ? "use_sliding_window and " : "", "sliding_window");
    require(architecture.kind != Kind::qwen3_moe || windows[layer] == window, type.where(),
            " is full_attention, but use_sliding_window applies to every layer of qwen3_moe");
  }
  return windows;
}

/// gpt-oss has YaRN unless its config says otherwise.
Json with_gpt_oss_rope(Json config) {
  if (config["rope_scaling"].is_null() && config["rope_parameters"].is_null()) {
    config.set(
        "rope_parameters",
        Json::Object{
            {"rope_type", "yarn"}, {"factor", 32.0}, {"truncate", false}, {"original_max_position_embeddings", 4096}});
  }
  if (find_setting({&config, &config["rope_scaling"], &config["rope_parameters"]}, "rope_theta") == nullptr)
    config.set("rope_theta", 150000.0);
  return config;
}

std::vector<bool> read_sparse_layers(const Json& config, Kind kind, int64_t layers) {
  std::vector<bool> is_sparse(static_cast<size_t>(layers), true);
  if (kind != Kind::qwen3_moe) return is_sparse;
  const int64_t step = count_or(config["decoder_sparse_step"], 1);
  for (int64_t layer = 0; layer < layers; ++layer) is_sparse[layer] = (layer + 1) % step == 0;
  if (config["mlp_only_layers"].is_null()) return is_sparse;
  for (const Json& number : config["mlp_only_layers"].array()) {
    if (const int64_t layer = size_setting(number, kMaxLayers, 0); layer < layers) is_sparse[layer] = false;
  }
  return is_sparse;
}

Experts read_experts(const Json& config, Kind kind, int64_t layers) {
  Experts experts{.in_layer = read_sparse_layers(config, kind, layers), .is_gpt_oss = kind == Kind::gpt_oss};
  const Json& local = config["num_local_experts"];
  experts.count = count(local.is_null() ? config.at("num_experts") : local, kMostExperts);
  require(config["num_experts"].integer_or(experts.count) == experts.count, config["num_experts"].where(),
          " differs from num_local_experts, which is another name for it");
  experts.per_token = count(config.at("num_experts_per_tok"), std::min(experts.count, kMaxPerToken));
  experts.intermediate = count(config.at(experts.is_gpt_oss ? "intermediate_size" : "moe_intermediate_size"));
  if (kind == Kind::qwen3_moe) experts.renormalizes = config["norm_topk_prob"].boolean_or(false);
  if (kind == Kind::qwen3_5_moe) experts.shared_intermediate = count(config.at("shared_expert_intermediate_size"));
  if (!experts.is_gpt_oss) return experts;
  const auto positive = [&](std::string_view key, double usual) {
    return static_cast<float>(number_setting(find_setting({&config}, key), usual, 1e-3, 1e30));
  };
  experts.swiglu_limit = positive("swiglu_limit", 7);
  experts.swiglu_alpha = positive("swiglu_alpha", 1.702);
  return experts;
}

std::vector<int64_t> read_delta_layers(const Json& config, int64_t layers) {
  const Json& types = config["layer_types"];
  const std::vector<bool> listed =
      types.is_null() ? std::vector<bool>() : read_layer_types(types, layers, "linear_attention");
  const int64_t interval = count_or(config["full_attention_interval"], 4);
  std::vector<int64_t> found;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (types.is_null() ? (layer + 1) % interval != 0 : listed[layer]) found.push_back(layer);
  }
  return found;
}

DeltaNetSizes read_delta_sizes(const Json& config) {
  constexpr int64_t kMaxHeads = 4096;
  constexpr int64_t kMaxTaps = 64;
  const auto size = [&](const char* key, int64_t fallback, int64_t most) {
    return static_cast<int>(count_or(config[key], fallback, most));
  };
  const DeltaNetSizes sizes{size("linear_num_key_heads", 16, kMaxHeads), size("linear_num_value_heads", 32, kMaxHeads),
                            size("linear_key_head_dim", 128, ops::kMaxDeltaHeadDim),
                            size("linear_value_head_dim", 128, ops::kMaxDeltaHeadDim),
                            size("linear_conv_kernel_dim", 4, kMaxTaps)};
  require(sizes.value_heads % sizes.key_heads == 0, config.where(), ": linear_num_key_heads is ", sizes.key_heads,
          ", which does not divide the ", sizes.value_heads, " value heads");
  return sizes;
}

void require_silu(const Json& activation) {
  const std::string name = activation.string_or("silu");
  require(name == "silu" || name == "swish", activation.where(), " is '", name, "', but only silu can run");
}

// Each of these leaves every tensor's name and shape as it is, and changes the result.
void refuse_variants(const Json& config, Kind kind) {
  require(config["is_causal"].boolean_or(true), config["is_causal"].where(),
          " is false, but only causal attention can run");
  for (const std::string_view key : {"use_bidirectional_attention", "rope_traditional"})
    require(!config[key].boolean_or(false), config[key].where(), " is true, which is not supported");
  if (kind != Kind::llama || config["layer_types"].is_null()) return;
  for (const Json& type : config["layer_types"].array())
    require(type.string() == "full_attention", type.where(), " is '", type.string(), "', but Llama has full_attention");
}

}  // namespace

Config Config::with_layers(const std::vector<int64_t>& numbers) const {
  Config part = *this;
  part.windows.clear();
  part.delta_layers.clear();
  part.experts.in_layer.clear();
  for (const int64_t number : numbers) {
    if (is_delta_layer(number)) part.delta_layers.push_back(part.layers());
    part.experts.in_layer.push_back(has_experts(number));
    part.windows.push_back(windows.at(static_cast<size_t>(number)));
  }
  return part;
}

Config Config::read(const Json& whole) {
  const Json& config = whole["text_config"].is_null() ? whole : whole["text_config"];
  const Architecture& usual = architecture_of(whole.at("model_type").string());
  const Kind kind = usual.kind;
  require_silu(config["hidden_act"]);
  refuse_variants(config, kind);

  Config model;
  model.vocabulary = count(config.at("vocab_size"));
  model.hidden = count(config.at("hidden_size"));
  model.query_heads = count(config.at("num_attention_heads"));
  model.key_heads = count_or(config["num_key_value_heads"], usual.key_heads > 0 ? usual.key_heads : model.query_heads);
  require(model.query_heads % model.key_heads == 0, config["num_key_value_heads"].where(), " is ", model.key_heads,
          ", which does not divide the ", model.query_heads, " attention heads");
  model.head_dim = count_or(config["head_dim"], usual.head_dim > 0 ? usual.head_dim : model.hidden / model.query_heads);
  require(model.head_dim > 0 && model.head_dim % 2 == 0 && model.head_dim <= ops::kMaxHeadDim, config.where(),
          ": head_dim is ", model.head_dim, ", but must be even and 2 to ", ops::kMaxHeadDim);
  model.eps = static_cast<float>(number_setting(find_setting({&config}, "rms_norm_eps"), usual.eps, 0, 1));
  model.head_norms = usual.is_qwen3();
  model.attention_bias =
      kind != Kind::qwen2 && kind != Kind::mistral && config["attention_bias"].boolean_or(kind == Kind::gpt_oss);
  model.qkv_bias = kind == Kind::qwen2;
  model.sinks = kind == Kind::gpt_oss;
  model.mlp_bias = kind == Kind::llama && config["mlp_bias"].boolean_or(false);
  model.tied = whole["tie_word_embeddings"].boolean_or(config["tie_word_embeddings"].boolean_or(false));

  const int64_t layers = count(config.at("num_hidden_layers"), kMaxLayers);
  if (kind == Kind::qwen3_moe || kind == Kind::qwen3_5_moe || kind == Kind::gpt_oss)
    model.experts = read_experts(config, kind, layers);
  if (std::ranges::count(model.experts.in_layer, true) < layers)
    model.intermediate = count(config.at("intermediate_size"));
  model.windows = read_windows(config, usual, layers);
  const int64_t positions = count_or(config["max_position_embeddings"], usual.positions, INT32_MAX);
  model.rope = kind == Kind::gpt_oss ? read_rope(with_gpt_oss_rope(config), model.head_dim, positions)
                                     : read_rope(config, model.head_dim, positions, usual.is_hybrid());
  if (!usual.is_hybrid()) return model;

  require_silu(config["output_gate_type"]);
  model.gated_attention = true;
  model.gain_offset = 1;
  model.delta_layers = read_delta_layers(config, layers);
  model.delta = read_delta_sizes(config);
  return model;
}

}  // namespace halfbyte::models::qwen
