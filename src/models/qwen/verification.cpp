// The stages of Llama and its kin, and a dense layer restated as a graph.
#include "models/qwen/family.h"
#include "models/qwen/layer.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

using enum Step::Kind;

class Runner final : public DecoderRunner {
 public:
  explicit Runner(const LayerRequest& request)
      : DecoderRunner(request), config_(Config::read(request.checkpoint.config())) {}

  int64_t candidates(std::string_view /*stage*/, int64_t /*row*/) const override { return config_.experts.count; }

  std::optional<Graph> graph(const LayerInput& input) override {
    if (config_.has_experts(input.layer)) return {};
    const nn::Loader layer = loader(input.layer);
    const auto gain = [&](const char* name) { return layer.read_floats(name); };
    Graph graph{.steps = {{"norm1", norm, {kLayerInput}, 0, gain("input_layernorm.weight"), config_.eps}},
                .given = {{kLayerInput, input.hidden}},
                .call_ends = input.call_ends};
    if (config_.is_delta_layer(input.layer)) {
      add_delta_net(graph, layer);
    } else {
      add_attention(graph, layer, config_.windows[input.layer]);
    }
    graph.steps.insert(graph.steps.end(),
                       {Step::gemm("attention_out", graph.steps.back().name, layer.read_group("attention_out")),
                        {"post_attention", residual, {kLayerInput, "attention_out"}},
                        {"norm2", norm, {"post_attention"}, 0, gain("post_attention_layernorm.weight"), config_.eps},
                        Step::gemm("fc1", "norm2", layer.read_group("fc1")),
                        {"activated", swiglu, {"fc1"}},
                        Step::gemm("fc2", "activated", layer.read_group("fc2")),
                        {"out", residual, {"post_attention", "fc2"}}});
    return graph;
  }

 private:
  void add_attention(Graph& graph, const nn::Loader& layer, int64_t window) const {
    const auto gain = [&](const char* name) { return config_.head_norms ? layer.read_floats(name) : Tensor(); };
    graph.steps.insert(graph.steps.end(), {Step::gemm("qkv", "norm1", layer.read_group("qkv")),
                                           {"q", band, {"qkv"}, 0, gain("self_attn.q_norm.weight"), config_.eps},
                                           {"k", band, {"qkv"}, 1, gain("self_attn.k_norm.weight"), config_.eps},
                                           {"v", band, {"qkv"}, 2},
                                           {"attention", attention, {"q", "k", "v"}}});
    if (config_.gated_attention)
      graph.steps.push_back({"gated", gate, {"attention", "qkv"}, config_.query_heads * config_.head_dim});

    Context& ctx = request_.ctx;
    const Tensor positions = consecutive_positions(0, graph.rows(), ctx.device()).positions;
    const Tensor frequencies = Tensor::from(config_.rope.frequencies).to(ctx.device());
    graph.rotation = ctx.download(ops::rope_table(ctx, positions, frequencies, config_.rope.amplitude));
    graph.head_dim = config_.head_dim;
    graph.query_heads = config_.query_heads;
    graph.gate_heads = config_.gated_attention ? config_.query_heads : 0;
    graph.key_heads = config_.key_heads;
    graph.is_causal = true;
    graph.window = window;
  }

  void add_delta_net(Graph& graph, const nn::Loader& layer) const {
    const Tensor gain = layer.read_floats("linear_attn.norm.weight");
    graph.steps.insert(graph.steps.end(),
                       {Step::gemm("qkvz", "norm1", layer.read_group("qkvz")),
                        {"delta", delta, {"qkvz", "norm1"}},
                        {"gated", gate, {"delta", "qkvz"}, config_.delta.channels(), gain, config_.eps}});
    graph.delta = read_delta_rule(layer, config_);
  }

  Config config_;
};

}  // namespace

StageTable stages(bool has_experts) {
  StageTable table{.inputs = {{"input_ids"}, {"embedded"}},
                   .layer = {{"norm1", {1}, {1}},
                             {"qkv", {1, 1}, {2, 1}},  // [q | k | v], or in Qwen3.5 [q | gate | k | v]
                             {"qkvz", {1, 1}, {2, 1}},
                             {"q", {2}, {3, 1}},  // after the norm and RoPE, as is k
                             {"k", {2}, {3, 1}},
                             {"v", {1}, {3, 1}},
                             {"attention", {2, 0, 1}, {6, 2, 1}},
                             {"delta", {4}, {6, 2, 1}},
                             {"gated", {1}, {6, 2, 1}},
                             {"attention_out", {1, 1}, {6, 3, 1}},
                             {"post_attention", {1}, {7, 3, 1}, Stage::Kind::diluted},
                             {"norm2", {2}, {8, 3, 1}, Stage::Kind::diluted},
                             {"fc1", {1, 1}, {9, 4, 1}},
                             {"activated", {1}, {10, 4, 1}},
                             {"fc2", {1, 1}, {11, 5, 1}},
                             {"out", {2}, {12, 5, 1}}},
                   .outputs = {{"norm"}, {"logits", {1, 1}}},
                   .residual_terms = {"out", "attention_out", "fc2"}};
  if (!has_experts) return table;
  table.layer.insert(std::ranges::find(table.layer, "fc1", &Stage::name),
                     {{"expert_choices", {}, {9, 3, 1}, Stage::Kind::indices},
                      {"router", {1}, {9, 3, 1}, Stage::Kind::weights},
                      {"moe_out", {3, 2}, {11, 5, 1}}});
  table.residual_terms.emplace_back("moe_out");
  return table;
}

std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request) { return std::make_unique<Runner>(request); }

}  // namespace halfbyte::models::qwen
