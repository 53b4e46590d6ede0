#include "models/qwen/config.h"

#include "core/error.h"
#include "models/qwen/settings.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxWidth = int64_t{1} << 24;
constexpr int64_t kMaxLayers = 4096;

int64_t count(const Json& value, int64_t most = kMaxWidth) {
  require(value.integer() >= 1 && value.integer() <= most, value.where(), " is ", value.integer(),
          ", but must be 1 to ", most);
  return value.integer();
}

int64_t count_or(const Json& value, int64_t fallback, int64_t most = kMaxWidth) {
  return value.is_null() ? fallback : count(value, most);
}

/// Qwen3's window: 0 unless it is switched on. A missing size means 4096, but a null one means none.
int64_t window_size(const Json& config) {
  if (!config["use_sliding_window"].boolean_or(false)) return 0;
  const Json* size = find_setting({&config}, "sliding_window");
  return size == nullptr ? 4096 : count_or(*size, 0, INT32_MAX);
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
  require(std::ssize(types.array()) == layers, types.where(), " has ", types.array().size(), " entries for ", layers,
          " layers");
  for (const Json& type : types.array()) {
    const bool slides = type.string() == "sliding_attention";
    require(slides || type.string() == "full_attention", type.where(), " is '", type.string(),
            "': expected full_attention or sliding_attention");
    require(!slides || window > 0, type.where(),
            " is sliding_attention, which needs use_sliding_window and sliding_window");
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

}  // namespace

Config Config::read(const Json& whole) {
  const Json& config = whole["text_config"].is_null() ? whole : whole["text_config"];
  const bool is_qwen3 = whole.at("model_type").string().starts_with("qwen3");
  const std::string activation = config["hidden_act"].string_or("silu");
  require(activation == "silu" || activation == "swish", config["hidden_act"].where(), " is '", activation,
          "', but only silu can run");

  Config model;
  model.vocabulary = count(config.at("vocab_size"));
  model.hidden = count(config.at("hidden_size"));
  model.intermediate = count(config.at("intermediate_size"));
  model.query_heads = count(config.at("num_attention_heads"));
  model.key_heads = count_or(config["num_key_value_heads"], model.query_heads);
  require(model.query_heads % model.key_heads == 0, config["num_key_value_heads"].where(), " is ", model.key_heads,
          ", which does not divide the ", model.query_heads, " attention heads");
  model.head_dim = count_or(config["head_dim"], is_qwen3 ? 128 : model.hidden / model.query_heads);
  require(model.head_dim > 0 && model.head_dim % 2 == 0 && model.head_dim <= ops::kMaxHeadDim, config.where(),
          ": head_dim is ", model.head_dim, ", but must be even and 2 to ", ops::kMaxHeadDim);
  model.eps = static_cast<float>(number_setting(find_setting({&config}, "rms_norm_eps"), 1e-6, 0, 1));
  model.head_norms = is_qwen3;
  model.attention_bias = config["attention_bias"].boolean_or(false);
  model.mlp_bias = !is_qwen3 && config["mlp_bias"].boolean_or(false);
  model.tied = whole["tie_word_embeddings"].boolean_or(false);

  const int64_t layers = count(config.at("num_hidden_layers"), kMaxLayers);
  model.windows = is_qwen3 ? read_windows(config, layers) : std::vector<int64_t>(static_cast<size_t>(layers));
  const int64_t positions = count_or(config["max_position_embeddings"], is_qwen3 ? 32768 : 2048, INT32_MAX);
  model.rope = read_rope(config, model.head_dim, positions);
  return model;
}

}  // namespace halfbyte::models::qwen
