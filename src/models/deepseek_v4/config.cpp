#include "models/deepseek_v4/config.h"

#include <cmath>
#include <limits>

#include "core/error.h"
#include "models/settings.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int64_t kMaxWidth = int64_t{1} << 20;
constexpr int64_t kMaxCount = 4096;
constexpr int64_t kMaxStreams = 8;
constexpr int64_t kMaxExpertsPerToken = 32;

constexpr std::string_view kSliding = "sliding_attention";
constexpr std::string_view kCsa = "compressed_sparse_attention";
constexpr std::string_view kHca = "heavily_compressed_attention";

int64_t size_or(const Json& value, int64_t fallback, int64_t most = kMaxWidth, int64_t least = 1) {
  return value.is_null() ? fallback : size_setting(value, most, least);
}

double number(const Json& object, std::string_view key, double fallback, double least, double most) {
  return number_setting(find_setting({&object}, key), fallback, least, most);
}

/// Refuses a setting that would change the model into one that is not implemented.
void require_only(const Json& config, std::string_view key, const Json& supported) {
  const Json& value = config[key];
  require(value.is_null() || value.dump() == supported.dump(), value.where(), " is ", value.dump(), ", but only ",
          supported.dump(), " can run");
}

/// Entries past the model's layers belong to draft blocks.
const Json& layer_entry(const Json& list, int64_t layer, int64_t layers) {
  require(std::ssize(list.array()) >= layers, list.where(), " has ", list.array().size(), " entries for ", layers,
          " layers");
  return list.array()[static_cast<size_t>(layer)];
}

int64_t ratio_of_type(const Json& config, const std::string& type, const std::string& where) {
  if (type == kSliding) return 0;
  require(type == kCsa || type == kHca, where, " is '", type, "': expected ", kSliding, ", ", kCsa, " or ", kHca);
  const bool is_csa = type == kCsa;
  const Json& scalar = config[is_csa ? "compress_rate_csa" : "compress_rate_hca"];
  const Json& rate = scalar.is_null() ? config["compress_rates"][type] : scalar;
  const int64_t ratio = size_or(rate, is_csa ? kCsaRatio : 128, kMaxCount);
  require((ratio == kCsaRatio) == is_csa, rate.where(), " is ", ratio, ", but ", kCsa, " alone has the ratio ",
          kCsaRatio, ", and always has it");
  return ratio;
}

int64_t read_ratio(const Json& config, int64_t layer, int64_t layers) {
  if (const Json& types = config["layer_types"]; !types.is_null()) {
    const Json& type = layer_entry(types, layer, layers);
    const Json& ratios = config["compress_ratios"];
    const bool ratios_give_the_rate = type.string() == kHca && !ratios.is_null() && config["compress_rates"].is_null();
    if (!ratios_give_the_rate) return ratio_of_type(config, type.string(), type.where());
  }
  if (const Json& ratios = config["compress_ratios"]; !ratios.is_null()) {
    return size_or(layer_entry(ratios, layer, layers), 0, kMaxCount, 0);
  }
  return ratio_of_type(config, std::string(layer > 2 && layer % 2 == 1 ? kCsa : kHca), config.where());
}

bool read_hashed(const Json& config, int64_t layer, int64_t layers) {
  const Json& types = config["mlp_layer_types"];
  if (types.is_null()) return layer < size_or(config["num_hash_layers"], 3, kMaxCount, 0);
  const Json& type = layer_entry(types, layer, layers);
  require(type.string() == "hash_moe" || type.string() == "moe", type.where(), " is '", type.string(),
          "': expected hash_moe or moe");
  return type.string() == "hash_moe";
}

RopeConfig read_scaling(const Json& scaling, double theta, int64_t max_positions) {
  RopeConfig rope{.theta = theta, .original_positions = static_cast<double>(max_positions)};
  const std::string type = scaling["rope_type"].string_or(scaling["type"].string_or("default"));
  if (type == "default") return rope;
  require(type == "yarn", scaling.where(), " is of the type '", type, "', but only yarn can run");
  require(scaling["attention_factor"].number_or(1) == 1, scaling["attention_factor"].where(),
          " must be 1: DeepSeek-V4 does not scale RoPE's magnitude");
  rope.original_positions = number(scaling, "original_max_position_embeddings", rope.original_positions, 1, INT32_MAX);
  rope.factor = number(scaling, "factor", static_cast<double>(max_positions) / rope.original_positions, 1e-3, 1e9);
  rope.beta_fast = number(scaling, "beta_fast", rope.beta_fast, 1e-6, 1e9);
  rope.beta_slow = number(scaling, "beta_slow", rope.beta_slow, 1e-6, 1e9);
  rope.truncate = scaling["truncate"].boolean_or(true);
  return rope;
}

void read_rope(const Json& config, Config& model) {
  const auto theta = [](const Json& object, const char* key, double fallback) {
    return number(object, key, fallback, 1.0001, 1e18);
  };
  const double sliding = theta(config, "rope_theta", 10000);
  const double compressed = theta(config, "compress_rope_theta", 160000);
  const Json& given = config[config["rope_scaling"].is_null() ? "rope_parameters" : "rope_scaling"];
  if (given["main"].is_object() && given["compress"].is_object()) {
    const auto nested = [&](const char* name, double fallback) {
      return read_scaling(given[name], theta(given[name], "rope_theta", fallback), model.max_positions);
    };
    model.sliding_rope = nested("main", sliding);
    model.compressed_rope = nested("compress", compressed);
  } else {
    // A flat object describes the compressing layers alone, whatever theta it carries.
    model.sliding_rope = read_scaling({}, sliding, model.max_positions);
    model.compressed_rope = read_scaling(given, compressed, model.max_positions);
  }

  const double share = number_setting(find_setting({&given["main"], &config}, "partial_rotary_factor"), 0.125, 0, 1);
  model.rope_dim = size_or(config["qk_rope_head_dim"], std::llround(share * static_cast<double>(model.head_dim)));
  require(model.rope_dim > 0 && model.rope_dim % 2 == 0 && model.rope_dim <= model.head_dim, config.where(),
          ": qk_rope_head_dim is ", model.rope_dim, ", but must be positive, even and at most head_dim, ",
          model.head_dim);
}

void read_attention(const Json& config, Config& model) {
  require_only(config, "num_key_value_heads", 1);
  require_only(config, "attention_bias", false);
  model.heads = size_or(config["num_attention_heads"], 64, kMaxCount);
  model.head_dim = size_or(config["head_dim"], 512, kMaxCount);
  model.query_rank = size_or(config["q_lora_rank"], 1024);
  model.output_groups = size_or(config["o_groups"], 8, kMaxCount);
  require(model.heads * model.head_dim % model.output_groups == 0, config.where(), ": o_groups is ",
          model.output_groups, ", which does not divide the ", model.heads, " heads of ", model.head_dim, " values");
  model.output_rank = size_or(config["o_lora_rank"], 1024);
  model.window = size_or(config["sliding_window"], 128);
  model.index_heads = size_or(config["index_n_heads"], 64, kMaxCount);
  model.index_head_dim = size_or(config["index_head_dim"], 128, kMaxCount);
  model.index_topk = size_or(config["index_topk"], 512);
  read_rope(config, model);
  for (const LayerConfig& layer : model.layers) {
    require(!layer.has_indexer() || model.rope_dim <= model.index_head_dim, config.where(), ": index_head_dim is ",
            model.index_head_dim, ", less than the ", model.rope_dim, " values that RoPE turns");
  }
}

void read_experts(const Json& config, Config& model) {
  require_only(config, "scoring_func", "sqrtsoftplus");
  require_only(config, "hidden_act", "silu");
  require_only(config, "n_shared_experts", 1);
  require_only(config, "norm_topk_prob", true);
  require_only(config, "mlp_bias", false);
  model.experts = size_or(config["n_routed_experts"], 256, kMaxCount);
  model.experts_per_token = size_or(config["num_experts_per_tok"], 6, kMaxExpertsPerToken);
  require(model.experts_per_token <= model.experts, config.where(), ": num_experts_per_tok is ",
          model.experts_per_token, ", more than the ", model.experts, " routed experts");
  model.intermediate = size_or(config["moe_intermediate_size"], 2048);
  model.routed_scale = static_cast<float>(number(config, "routed_scaling_factor", 1.5, 0, 1e9));
  const auto limit = static_cast<float>(number(config, "swiglu_limit", 10, 0, 1e30));
  model.swiglu_limit = limit > 0 ? limit : std::numeric_limits<float>::infinity();
}

}  // namespace

Config Config::read(const Json& config) {
  Config model;
  model.vocabulary = size_setting(config.at("vocab_size"), int64_t{1} << 24);
  model.hidden = size_setting(config.at("hidden_size"), kMaxWidth);
  model.max_positions = size_or(config["max_position_embeddings"], 1 << 20, INT32_MAX);
  model.eps = static_cast<float>(number(config, "rms_norm_eps", 1e-6, 0, 1));
  model.tied = config["tie_word_embeddings"].boolean_or(false);
  const int64_t layers = size_setting(config.at("num_hidden_layers"), kMaxCount);
  for (int64_t layer = 0; layer < layers; ++layer) {
    model.layers.push_back({read_ratio(config, layer, layers), read_hashed(config, layer, layers)});
  }
  model.streams = size_or(config["hc_mult"], 4, kMaxStreams);
  model.sinkhorn_rounds = size_or(config["hc_sinkhorn_iters"], 20, kMaxCount);
  model.stream_eps = static_cast<float>(number(config, "hc_eps", 1e-6, 0, 1));
  read_attention(config, model);
  read_experts(config, model);
  return model;
}

}  // namespace halfbyte::models::deepseek_v4
