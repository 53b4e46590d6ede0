#include "models/qwen/config.h"

#include "core/error.h"
#include "models/settings.h"
#include "ops/attention.h"
#include "ops/delta_net.h"

namespace halfbyte::models::qwen {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxWidth = int64_t{1} << 24;
constexpr int64_t kMaxLayers = 4096;

int64_t count(const Json& value, int64_t most = kMaxWidth) { return size_setting(value, most); }

int64_t count_or(const Json& value, int64_t fallback, int64_t most = kMaxWidth) {
  return value.is_null() ? fallback : count(value, most);
}

/// Qwen3's window: 0 unless it is switched on. A missing size means 4096, but a null one means none.
int64_t window_size(const Json& config) {
  if (!config["use_sliding_window"].boolean_or(false)) return 0;
  const Json* size = find_setting({&config}, "sliding_window");
  return size == nullptr ? 4096 : count_or(*size, 0, INT32_MAX);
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

std::vector<int64_t> read_windows(const Json& config, int64_t layers) {
  const int64_t window = window_size(config);
  const Json& types = config["layer_types"];
  std::vector<int64_t> windows;
  if (types.is_null()) {
    const int64_t first = config["max_window_layers"].integer_or(28);
    for (int64_t layer = 0; layer < layers; ++layer) windows.push_back(layer >= first ? window : 0);
    return windows;
  }
  for (const bool slides : read_layer_types(types, layers, "sliding_attention")) {
    require(!slides || window > 0, types.array()[windows.size()].where(),
            " is sliding_attention, which needs use_sliding_window and sliding_window");
    windows.push_back(slides ? window : 0);
  }
  return windows;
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
void refuse_variants(const Json& config, bool is_qwen3) {
  require(config["is_causal"].boolean_or(true), config["is_causal"].where(),
          " is false, but only causal attention can run");
  for (const std::string_view key : {"use_bidirectional_attention", "rope_traditional"})
    require(!config[key].boolean_or(false), config[key].where(), " is true, which is not supported");
  if (is_qwen3 || config["layer_types"].is_null()) return;
  for (const Json& type : config["layer_types"].array())
    require(type.string() == "full_attention", type.where(), " is '", type.string(), "', but Llama has full_attention");
}

}  // namespace

Config Config::with_layers(const std::vector<int64_t>& numbers) const {
  Config part = *this;
  part.windows.clear();
  part.delta_layers.clear();
  for (const int64_t number : numbers) {
    if (is_delta_layer(number)) part.delta_layers.push_back(part.layers());
    part.windows.push_back(windows.at(static_cast<size_t>(number)));
  }
  return part;
}

Config Config::read(const Json& whole) {
  const Json& config = whole["text_config"].is_null() ? whole : whole["text_config"];
  const bool is_qwen3 = whole.at("model_type").string().starts_with("qwen3");
  const bool is_hybrid = whole["model_type"].string().starts_with("qwen3_5");
  require_silu(config["hidden_act"]);
  refuse_variants(config, is_qwen3);

  Config model;
  model.vocabulary = count(config.at("vocab_size"));
  model.hidden = count(config.at("hidden_size"));
  model.intermediate = count(config.at("intermediate_size"));
  model.query_heads = count(config.at("num_attention_heads"));
  model.key_heads = count_or(config["num_key_value_heads"], is_hybrid ? 4 : model.query_heads);
  require(model.query_heads % model.key_heads == 0, config["num_key_value_heads"].where(), " is ", model.key_heads,
          ", which does not divide the ", model.query_heads, " attention heads");
  const int64_t qwen_head_dim = is_hybrid ? 256 : 128;
  model.head_dim = count_or(config["head_dim"], is_qwen3 ? qwen_head_dim : model.hidden / model.query_heads);
  require(model.head_dim > 0 && model.head_dim % 2 == 0 && model.head_dim <= ops::kMaxHeadDim, config.where(),
          ": head_dim is ", model.head_dim, ", but must be even and 2 to ", ops::kMaxHeadDim);
  model.eps = static_cast<float>(number_setting(find_setting({&config}, "rms_norm_eps"), 1e-6, 0, 1));
  model.head_norms = is_qwen3;
  model.attention_bias = config["attention_bias"].boolean_or(false);
  model.mlp_bias = !is_qwen3 && config["mlp_bias"].boolean_or(false);
  model.tied = whole["tie_word_embeddings"].boolean_or(config["tie_word_embeddings"].boolean_or(false));

  const int64_t layers = count(config.at("num_hidden_layers"), kMaxLayers);
  model.windows =
      is_qwen3 && !is_hybrid ? read_windows(config, layers) : std::vector<int64_t>(static_cast<size_t>(layers));
  const int64_t positions = count_or(config["max_position_embeddings"], is_qwen3 ? 32768 : 2048, INT32_MAX);
  model.rope = read_rope(config, model.head_dim, positions, is_hybrid);
  if (!is_hybrid) return model;

  require_silu(config["output_gate_type"]);
  model.gated_attention = true;
  model.gain_offset = 1;
  model.delta_layers = read_delta_layers(config, layers);
  model.delta = read_delta_sizes(config);
  return model;
}

}  // namespace halfbyte::models::qwen
