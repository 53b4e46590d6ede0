#include "models/deepseek_v4/family.h"

#include <array>
#include <utility>

#include "core/error.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

using nn::TensorSpec, nn::TensorTable;
using enum nn::TensorRole;
using Renaming = std::pair<std::string_view, std::string_view>;

// Applied in order to a name with a dot at each end.
constexpr std::array kRenamings{
    Renaming{".embed.", ".embed_tokens."},
    Renaming{".hc_head_", ".hc_head.hc_"},
    Renaming{".hc_attn_", ".attn_hc."},
    Renaming{".hc_ffn_", ".ffn_hc."},
    Renaming{".attn_norm.", ".input_layernorm."},
    Renaming{".ffn_norm.", ".post_attention_layernorm."},
    Renaming{".attn.", ".self_attn."},
    Renaming{".ffn.", ".mlp."},
    Renaming{".compressor.norm.", ".compressor.kv_norm."},
    Renaming{".indexer.compressor.", ".indexer."},
    Renaming{".indexer.", ".compressor.indexer."},
    Renaming{".attn_sink.", ".sinks."},
    Renaming{".ape.", ".position_bias."},
    Renaming{".q_norm.", ".q_a_norm."},
    Renaming{".wq_a.", ".q_a_proj."},
    Renaming{".wq_b.", ".q_b_proj."},
    Renaming{".wkv.", ".kv_proj."},
    Renaming{".wgate.", ".gate_proj."},
    Renaming{".wo_a.", ".o_a_proj."},
    Renaming{".wo_b.", ".o_b_proj."},
    Renaming{".gate.bias.", ".gate.e_score_correction_bias."},
    Renaming{".w1.", ".gate_proj."},
    Renaming{".w3.", ".up_proj."},
    Renaming{".w2.", ".down_proj."},
};

constexpr std::string_view kModel = "model.";
// Newer versions of transformers have a `scorer`, and save nearly DeepSeek's names under "model.".
constexpr Renaming kScorer{".weights_proj", ".scorer.weights_proj"};
constexpr Renaming kSavedNorm{".attn.kv_norm.", ".attn.norm."};

std::string replaced(std::string text, const Renaming& renaming) {
  const size_t at = text.find(renaming.first);
  return at == std::string::npos ? text : text.replace(at, renaming.first.size(), renaming.second);
}

std::string restored(std::string text, const Renaming& renaming) {
  return replaced(std::move(text), {renaming.second, renaming.first});
}

/// The name in the files of what DeepSeek calls `official`. For one that is missing, the most likely.
std::string stored_name(const io::Checkpoint& checkpoint, const std::string& official) {
  const auto is_stored = [&](const std::string& name) { return checkpoint.has(name) || checkpoint.has_layer(name); };
  if (is_stored(official)) return official;
  const std::string renamed = transformers_name(official);
  for (const std::string& name :
       {renamed, replaced(renamed, kScorer), cat(kModel, official), cat(kModel, replaced(official, kSavedNorm))}) {
    if (is_stored(name)) return name;
  }
  const bool has_root = !checkpoint.names().empty() && checkpoint.names().back().starts_with(kModel);
  return has_root || checkpoint.has("lm_head.weight") ? renamed : official;
}

/// Every tensor and layer under each name that a version of transformers gives it.
TensorTable framework_tensors(const io::Checkpoint& checkpoint, std::optional<io::QkvOrder> /*order*/) {
  TensorTable table;
  const auto add = [&](const std::string& name, const std::string& stored) {
    table.push_back({.name = restored(name, kScorer), .shape = {}, .stored = stored});
    if (std::string newer = replaced(table.back().name, kScorer); newer != table.back().name)
      table.push_back({.name = std::move(newer), .shape = {}, .stored = stored});
  };
  // Of two entries with one name the first counts, and a stored name may be transformers' already.
  for (const bool is_official : {false, true}) {
    for (const auto* names : {&checkpoint.names(), &checkpoint.layers()}) {
      for (const std::string& stored : *names) {
        const std::string official =
            restored(stored.substr(stored.starts_with(kModel) ? kModel.size() : 0), kSavedNorm);
        add(is_official ? transformers_name(official) : stored, stored);
      }
    }
  }
  return table;
}

/// A hyper-connection with so many `outputs`.
TensorTable connection_tensors(const Config& config, int64_t outputs, int64_t scales) {
  const int64_t inputs = config.streams * config.hidden;
  return {nn::parameter("fn", {outputs, inputs}, {0, nn::fan_in_deviation(inputs), DType::f32}),
          nn::parameter("base", {outputs}, {0, 0.5F, DType::f32}),
          nn::parameter("scale", {scales}, {0.5F, 0.1F, DType::f32})};
}

TensorTable compressor_tensors(const Config& config, const LayerConfig& layer, int64_t width) {
  const int64_t channels = layer.has_indexer() ? 2 * width : width;
  return {{"wkv", {channels, config.hidden}},
          {"wgate", {channels, config.hidden}},
          nn::parameter("ape", {layer.ratio, channels}, {0, 0.5F, DType::f32}),
          nn::norm_weight("norm", width)};
}

TensorTable attention_tensors(const Config& config, const LayerConfig& layer) {
  const int64_t queries = config.heads * config.head_dim;
  const int64_t grouped = config.output_groups * config.output_rank;
  TensorTable table{{"wq_a", {config.query_rank, config.hidden}},
                    nn::norm_weight("q_norm", config.query_rank),
                    {"wq_b", {queries, config.query_rank}},
                    {"wkv", {config.head_dim, config.hidden}},
                    nn::norm_weight("kv_norm", config.head_dim),
                    nn::parameter("attn_sink", {config.heads}, {0, 1, DType::f32}),
                    {.name = "wo_a", .shape = {grouped, queries / config.output_groups}, .takes_rotation = false},
                    {"wo_b", {config.hidden, grouped}}};
  if (layer.compresses()) nn::append(table, "compressor.", compressor_tensors(config, layer, config.head_dim));
  if (!layer.has_indexer()) return table;
  nn::append(table, "indexer.compressor.", compressor_tensors(config, layer, config.index_head_dim));
  table.push_back({"indexer.wq_b", {config.index_heads * config.index_head_dim, config.query_rank}});
  table.push_back({"indexer.weights_proj", {config.index_heads, config.hidden}});
  return table;
}

TensorTable moe_tensors(const Config& config, const LayerConfig& layer) {
  // Routing turns on small differences between scores, so the router's input is never quantised. Under DeepSeek's
  // names its selection bias looks like the layer's own.
  TensorTable table{
      {"gate", {config.experts, config.hidden}, dense, "", layer.hashed ? nn::Bias::none : nn::Bias::optional, true},
      layer.hashed ? nn::parameter("gate.tid2eid", {config.vocabulary, config.experts_per_token}, {.dtype = DType::i64})
                   : nn::parameter("gate.bias", {config.experts}, {0, 0.02F, DType::f32})};
  const TensorTable expert{{"w1", {config.intermediate, config.hidden}, projection, "gate_up"},
                           {"w3", {config.intermediate, config.hidden}, projection, "gate_up"},
                           {"w2", {config.hidden, config.intermediate}}};
  TensorTable routed = expert;
  for (TensorSpec& spec : routed) spec.takes_rotation = false;
  for (int64_t index = 0; index < config.experts; ++index) nn::append(table, cat("experts.", index, "."), routed);
  nn::append(table, "shared_experts.", expert);
  return table;
}

}  // namespace

std::string transformers_name(std::string_view name) {
  if (name == "head" || name.starts_with("head.")) return cat("lm_", name);
  std::string dotted = cat(".", name, ".");
  for (const Renaming& renaming : kRenamings) dotted = replaced(std::move(dotted), renaming);
  return cat(kModel, dotted.substr(1, dotted.size() - 2));
}

TensorTable tensors_of(const Config& config) {
  TensorTable table;
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const std::string prefix = cat("layers.", index, ".");
    const LayerConfig& layer = config.layers[index];
    for (const std::string site : {"attn", "ffn"}) {
      nn::append(table, cat(prefix, "hc_", site, "_"),
                 connection_tensors(config, (2 + config.streams) * config.streams, 3));
      nn::append(table, prefix, {nn::norm_weight(site + "_norm", config.hidden)});
      nn::append(table, cat(prefix, site, "."),
                 site == "attn" ? attention_tensors(config, layer) : moe_tensors(config, layer));
    }
  }
  table.push_back({"embed", {config.vocabulary, config.hidden}, embedding});
  nn::append(table, "hc_head_", connection_tensors(config, config.streams, 1));
  table.push_back(nn::norm_weight("norm", config.hidden));
  table.push_back({.name = "head", .shape = {config.vocabulary, config.hidden}, .role = head, .tied = config.tied});
  return table;
}

TensorTable tensors_in(const io::Checkpoint& checkpoint) {
  TensorTable table = tensors_of(Config::read(checkpoint.config()));
  for (TensorSpec& spec : table) spec.stored = stored_name(checkpoint, spec.name);
  return table;
}

Family family() {
  return {.name = "deepseek_v4",
          .model_types = {"deepseek_v4"},
          .options = {"max_memory", "fp8_cache"},
          .tensors = tensors_in,
          .presets = presets(),
          .load = load,
          .stages = stages(),
          .open_layers = open_layers,
          .framework_tensors = framework_tensors};
}

}  // namespace halfbyte::models::deepseek_v4
