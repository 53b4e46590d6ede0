#include "verify/blocks.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "models/qwen/family.h"
#include "models/qwen/layer.h"
#include "ops/attention.h"

namespace halfbyte::jobs::compare {
namespace {

namespace h3 = models::h3;
namespace qwen = models::qwen;
using enum Step::Kind;

Step linear_step(const std::string& name, const std::string& input, std::vector<LinearWeights> parts) {
  return {.name = name, .kind = linear, .inputs = {input}, .parts = std::move(parts)};
}

/// The steps from "norm1" to "attention_out".
void add_attention(Graph& graph, const nn::Loader& reader, const qwen::Config& config, int64_t window) {
  Context& ctx = reader.context();
  const auto head_gain = [&](const char* name) {
    return config.head_norms ? reader.read_floats(cat(name, ".weight")) : Tensor();
  };
  const int64_t queries = config.query_heads * config.head_dim;
  graph.steps.insert(graph.steps.end(), {linear_step("qkv", "norm1", reader.read_group("qkv")),
                                         {"q", band, {"qkv"}, 0, head_gain("self_attn.q_norm"), config.eps},
                                         {"k", band, {"qkv"}, 1, head_gain("self_attn.k_norm"), config.eps},
                                         {"v", band, {"qkv"}, 2},
                                         {"attention", attention, {"q", "k", "v"}}});
  if (config.gated_attention) graph.steps.push_back({"gated", gate, {"attention", "qkv"}, queries});
  graph.steps.push_back(linear_step("attention_out", graph.steps.back().name, reader.read_group("attention_out")));

  std::vector<int32_t> positions(graph.rows());
  std::iota(positions.begin(), positions.end(), 0);
  graph.rotation =
      ctx.download(ops::rope_table(ctx, Tensor::from(positions).to(ctx.device()),
                                   Tensor::from(config.rope.frequencies).to(ctx.device()), config.rope.amplitude));
  graph.head_dim = config.head_dim;
  graph.query_heads = config.query_heads;
  graph.gate_heads = config.gated_attention ? config.query_heads : 0;
  graph.key_heads = config.key_heads;
  graph.is_causal = true;
  graph.window = window;
}

void add_delta_net(Graph& graph, const nn::Loader& reader, const qwen::Config& config) {
  const DeltaNetSizes& sizes = config.delta;
  graph.steps.insert(
      graph.steps.end(),
      {linear_step("qkvz", "norm1", reader.read_group("qkvz")),
       {"delta", delta, {"qkvz", "norm1"}},
       {"gated", gate, {"delta", "qkvz"}, sizes.channels(), reader.read_floats("linear_attn.norm.weight"), config.eps},
       linear_step("attention_out", "gated", reader.read_group("attention_out"))});
  graph.delta = qwen::read_delta_rule(reader, config);
}

}  // namespace

Graph h3_block(const h3::Reader& reader, int64_t index, const Tensor& hidden, const Tensor& positions,
               const Tensor& time, const std::vector<int32_t>& adaln_rows, ThreadPool& threads) {
  const h3::Config& config = reader.config();
  const std::string prefix = h3::block_prefix(index);
  const auto gain = [&](std::string_view name) { return reader.gain(cat(prefix, name)); };
  const auto layer = [&](std::string_view name) { return reader.linear(cat(prefix, name), threads); };
  return {.steps = {linear_step("adaln", "time", layer(h3::kAdaln)),
                    {"norm1", norm, {kBlockInput, "adaln"}, 0, gain("norm1"), config.norm_eps},
                    linear_step("qkv", "norm1", layer("attn.qkv_proj")),
                    {"q", band, {"qkv"}, 0, gain("attn.q_norm"), config.qk_norm_eps},
                    {"k", band, {"qkv"}, 1, gain("attn.k_norm"), config.qk_norm_eps},
                    {"v", band, {"qkv"}, 2},
                    {"mixed", attention, {"q", "k", "v"}},
                    linear_step("attention", "mixed", layer("attn.out_proj")),
                    {"post_attention", residual, {kBlockInput, "attention", "adaln"}, 2},
                    {"norm2", norm, {"post_attention", "adaln"}, 3, gain("norm2"), config.norm_eps},
                    linear_step("fc1", "norm2", layer("mlp.fc1")),
                    {"activated", swiglu, {"fc1"}},
                    linear_step("fc2", "activated", layer("mlp.fc2")),
                    {"out", residual, {"post_attention", "fc2", "adaln"}, 5}},
          .given = {{kBlockInput, hidden}, {"time", time}},
          .head_dim = config.head_dim,
          .query_heads = config.heads,
          .key_heads = config.heads,
          .rotation = h3::rope_rotation(positions, reader.rope_frequencies(), threads),
          .adaln_rows = adaln_rows};
}

void make_sparse(Graph& graph, const h3::Reader& reader, int64_t index, const BlockSparsity& sparsity,
                 ThreadPool& threads) {
  graph.sparsity = sparsity;
  if (sparsity.method != SparseMethod::vsa) return;
  const auto mixed = std::ranges::find(graph.steps, "mixed", &Step::name);
  mixed->inputs.emplace_back("gate_compress");
  graph.steps.insert(
      mixed, linear_step("gate_compress", "norm1", reader.linear(cat(h3::block_prefix(index), h3::kGate), threads)));
}

Graph qwen_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index, const Tensor& hidden) {
  const auto config = models::qwen::Config::read(checkpoint.config());
  require(index < config.layers(), checkpoint.path(), " has no layer ", index, ": its last is ", config.layers() - 1);
  const nn::Loader reader = nn::Loader(ctx, checkpoint, qwen::tensors_in(checkpoint)).under(cat("layers.", index, "."));
  Graph graph{.steps = {{"norm1", norm, {kBlockInput}, 0, reader.read_floats("input_layernorm.weight"), config.eps}},
              .given = {{kBlockInput, hidden}}};
  if (config.is_delta_layer(index)) {
    add_delta_net(graph, reader, config);
  } else {
    add_attention(graph, reader, config, config.windows[index]);
  }
  graph.steps.insert(
      graph.steps.end(),
      {{"post_attention", residual, {kBlockInput, "attention_out"}},
       {"norm2", norm, {"post_attention"}, 0, reader.read_floats("post_attention_layernorm.weight"), config.eps},
       linear_step("fc1", "norm2", reader.read_group("fc1")),
       {"activated", swiglu, {"fc1"}},
       linear_step("fc2", "activated", reader.read_group("fc2")),
       {"out", residual, {"post_attention", "fc2"}}});
  return graph;
}

std::vector<int64_t> qwen_layers(const io::Checkpoint& checkpoint) { return models::stored_part(checkpoint).layers; }

}  // namespace halfbyte::jobs::compare
