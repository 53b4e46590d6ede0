#include "models/qwen/family.h"

#include "core/error.h"
#include "models/naming.h"
#include "models/qwen/moe.h"

namespace halfbyte::models::qwen {
namespace {

using nn::Bias, nn::TensorSpec, nn::TensorTable;
using enum nn::TensorRole;

TensorSpec norm(const Config& config, const std::string& name, int64_t size) {
  TensorSpec spec = nn::norm_weight(name, size);
  spec.offset = config.gain_offset;
  spec.init.mean -= config.gain_offset;
  return spec;
}

/// A gated q_proj is stored as each head's query and then its gate. It runs as all queries and then all gates.
std::vector<nn::RowRun> query_order(const Config& config) {
  std::vector<nn::RowRun> runs;
  for (int64_t half = 0; config.gated_attention && half < 2; ++half) {
    for (int64_t head = 0; head < config.query_heads; ++head)
      runs.push_back({(2 * head + half) * config.head_dim, (2 * head + half + 1) * config.head_dim});
  }
  return runs;
}

TensorTable attention_tensors(const Config& config) {
  const int64_t queries = config.query_heads * config.head_dim;
  const int64_t keys = config.key_heads * config.head_dim;
  const Bias bias = config.attention_bias || config.qkv_bias ? Bias::required : Bias::none;
  const Bias output_bias = config.attention_bias ? Bias::required : Bias::none;
  TensorTable table{{.name = "self_attn.q_proj",
                     .shape = {config.gated_attention ? 2 * queries : queries, config.hidden},
                     .group = "qkv",
                     .bias = bias,
                     .row_order = query_order(config)},
                    {"self_attn.k_proj", {keys, config.hidden}, projection, "qkv", bias},
                    {"self_attn.v_proj", {keys, config.hidden}, projection, "qkv", bias},
                    {"self_attn.o_proj", {config.hidden, queries}, projection, "attention_out", output_bias}};
  if (config.experts.is_gpt_oss) {
    for (TensorSpec& spec : table) spec.role = dense;  // as it is released
  }
  if (config.sinks) table.push_back(nn::parameter("self_attn.sinks", {config.query_heads}, {0, 1}));
  if (config.head_norms) {
    for (const char* name : {"self_attn.q_norm", "self_attn.k_norm"})
      table.push_back(norm(config, name, config.head_dim));
  }
  return table;
}

// With these random values the heads forget over a few tokens to a few hundred.
TensorTable delta_net_tensors(const Config& config) {
  const DeltaNetSizes& sizes = config.delta;
  return {{"linear_attn.in_proj_qkv", {sizes.channels(), config.hidden}, projection, "qkvz"},
          {"linear_attn.in_proj_z", {sizes.value_channels(), config.hidden}, projection, "qkvz"},
          {"linear_attn.in_proj_b", {sizes.value_heads, config.hidden}, dense},
          {"linear_attn.in_proj_a", {sizes.value_heads, config.hidden}, dense},
          nn::parameter("linear_attn.A_log", {sizes.value_heads}, {0, 1}),
          nn::parameter("linear_attn.dt_bias", {sizes.value_heads}, {-4, 1}),
          nn::parameter("linear_attn.conv1d.weight", {sizes.channels(), 1, sizes.taps}, {0, 0.5F}),
          nn::norm_weight("linear_attn.norm", sizes.value_dim),  // alone among the norms, it has no offset
          {"linear_attn.out_proj", {config.hidden, sizes.value_channels()}, projection, "attention_out"}};
}

std::optional<ScoreLayers> score_layers(const nn::Loader& model, int64_t layer) {
  const Config config = Config::read(model.checkpoint().config());
  if (config.is_delta_layer(layer)) return {};
  const nn::Loader loader = model.under(cat("layers.", layer, ".self_attn."));
  ScoreLayers layers{loader.spec("q_proj").stored_name(), loader.spec("k_proj").stored_name(), config.head_dim,
                     (config.gated_attention ? 2 : 1) * config.head_dim, std::vector<float>(config.head_dim, 1)};
  if (!config.head_norms) return layers;
  std::ranges::transform(loader.read_floats("q_norm.weight").floats(), loader.read_floats("k_norm.weight").floats(),
                         layers.gains.begin(), std::multiplies<>());
  return layers;
}

TensorTable mlp_tensors(const Config& config) {
  const Bias bias = config.mlp_bias ? Bias::required : Bias::none;
  return {{"mlp.gate_proj", {config.intermediate, config.hidden}, projection, "fc1", bias},
          {"mlp.up_proj", {config.intermediate, config.hidden}, projection, "fc1", bias},
          {"mlp.down_proj", {config.hidden, config.intermediate}, projection, "fc2", bias}};
}

Family describe(std::string_view name, std::vector<std::string_view> model_types, std::vector<Preset> presets,
                bool has_experts) {
  Family family{.name = name,
                .model_types = std::move(model_types),
                .options = {"lora"},
                .tensors = tensors_in,
                .presets = std::move(presets),
                .load = load,
                .stages = stages(has_experts),
                .open_layers = open_layers,
                .score_layers = score_layers};
  if (has_experts) family.options.emplace_back("max_memory");
  return family;
}

}  // namespace

TensorTable tensors_of(const Config& config, const std::string& root,
                       const std::function<bool(const std::string&)>& is_stacked) {
  TensorTable table;
  for (int64_t index = 0; index < config.layers(); ++index) {
    const std::string layer = cat("layers.", index, ".");
    nn::append(table, layer, {norm(config, "input_layernorm", config.hidden)});
    nn::append(table, layer, config.is_delta_layer(index) ? delta_net_tensors(config) : attention_tensors(config));
    nn::append(table, layer, {norm(config, "post_attention_layernorm", config.hidden)});
    if (config.has_experts(index)) {
      nn::append(table, layer + "mlp.", moe_tensors(config, is_stacked && is_stacked(root + layer + "mlp.")));
    } else {
      nn::append(table, layer, mlp_tensors(config));
    }
  }
  table.push_back({"embed_tokens", {config.vocabulary, config.hidden}, embedding});
  table.push_back(norm(config, "norm", config.hidden));
  for (TensorSpec& spec : table) spec.stored = root + spec.name;
  table.push_back({.name = "lm_head", .shape = {config.vocabulary, config.hidden}, .role = head, .tied = config.tied});
  return table;
}

TensorTable tensors_in(const io::Checkpoint& checkpoint) {
  Config config = Config::read(checkpoint.config());
  if (has_mlx_norms(checkpoint)) config.gain_offset = 0;
  TensorTable table = tensors_of(config, text_root(checkpoint),
                                 [&](const std::string& prefix) { return has_stacks(checkpoint, prefix); });
  for (TensorSpec& spec : table) spec.shape = stored_shape(checkpoint, spec.stored, spec.shape);
  table.back().stored = head_name(checkpoint);
  return table;
}

Family family() {
  return describe("qwen", {"llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text"}, presets(), false);
}

Family moe_family() {
  return describe("qwen_moe", {"qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text"}, moe_presets(), true);
}

Family gpt_oss_family() { return describe("gpt_oss", {"gpt_oss"}, gpt_oss_presets(), true); }

}  // namespace halfbyte::models::qwen
