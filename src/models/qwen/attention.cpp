#include "models/qwen/attention.h"

#include <algorithm>

#include "nn/cache.h"
#include "nn/fusion.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

/// The first stored row of each head's query, and then of each head's gate.
std::vector<int64_t> gated_order(const Config& config) {
  std::vector<int64_t> begins;
  for (int64_t half = 0; half < 2; ++half) {
    for (int64_t head = 0; head < config.query_heads; ++head) begins.push_back((2 * head + half) * config.head_dim);
  }
  return begins;
}

Tensor queries_then_gates(const Tensor& stored, const Config& config) {
  std::vector<Tensor> heads;
  for (const int64_t begin : gated_order(config)) heads.push_back(stored.slice_rows(begin, begin + config.head_dim));
  return join_rows(heads);
}

nn::Linear read_qkv(const Reader& reader, const Config& config) {
  const int64_t keys = config.key_heads * config.head_dim;
  if (!config.gated_attention) {
    return reader.linear({{"self_attn.q_proj", config.query_heads * config.head_dim},
                          {"self_attn.k_proj", keys},
                          {"self_attn.v_proj", keys}},
                         config.hidden, config.attention_bias);
  }
  const auto part = [&](const char* name) { return reader.weights(name, keys, config.hidden, config.attention_bias); };
  const int64_t first_key = 2 * config.query_heads * config.head_dim;
  std::vector<nn::LowRank> updates = reader.updates("self_attn.q_proj", first_key, config.hidden);
  std::vector<nn::OutputRun> heads;
  for (const int64_t begin : gated_order(config)) heads.push_back({begin, begin + config.head_dim});
  for (nn::LowRank& update : updates) update.reorder(heads);
  for (const auto& [name, first] : {std::pair{"self_attn.k_proj", first_key}, {"self_attn.v_proj", first_key + keys}})
    std::ranges::copy(reader.updates(name, keys, config.hidden, first), std::back_inserter(updates));
  return reader.adapted({reader.ctx(), {read_queries(reader), part("self_attn.k_proj"), part("self_attn.v_proj")}},
                        updates);
}

class Attention final : public Mixer {
 public:
  Attention(const Reader& reader, const Config& config, int64_t window)
      : head_dim_(config.head_dim),
        queries_(config.query_heads * head_dim_),
        keys_(config.key_heads * head_dim_),
        window_(window),
        eps_(config.eps),
        qkv_(read_qkv(reader, config)),
        q_norm_(config.head_norms ? reader.gain("self_attn.q_norm", head_dim_) : Tensor()),
        k_norm_(config.head_norms ? reader.gain("self_attn.k_norm", head_dim_) : Tensor()),
        out_(reader.linear({{"self_attn.o_proj", config.hidden}}, queries_, config.attention_bias)) {}

  Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                const nn::Probe& probe) const override {
    const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", qkv_, x);
    const int64_t first_key = qkv.cols() - 2 * keys_;  // any gates lie between the queries and the keys
    const Heads heads{qkv.slice_cols(0, queries_), qkv.slice_cols(first_key, first_key + keys_),
                      qkv.slice_cols(first_key + keys_, qkv.cols()), head_dim_};
    const Tensor q =
        nn::cache_heads(ctx, probe, heads, {q_norm_, k_norm_, eps_, inputs.rotation}, inputs.places, inputs.past);
    if (inputs.wanted == 0) return {};

    const TokenPositions places{inputs.wanted_rows(inputs.places.sequences),
                                inputs.wanted_rows(inputs.places.positions), inputs.places.one_run};
    RowSource mixed = RowSource::plain(
        probe(ctx, "attention", ops::cached_attention(ctx, inputs.wanted_rows(q), places, inputs.past, window_)));
    if (first_key > queries_) {
      const Tensor gates = inputs.wanted_rows(qkv).slice_cols(queries_, first_key);
      mixed = nn::stage(ctx, probe, "gated", RowSource::gate(mixed.x, gates));
    }
    return nn::add_layer(ctx, probe, "attention_out", {inputs.wanted_rows(h)}, out_, mixed);
  }

  WeightList weights() override { return {{&q_norm_, &k_norm_}, {&qkv_, &out_}}; }

 private:
  int64_t head_dim_;
  int64_t queries_;
  int64_t keys_;
  int64_t window_;
  float eps_;
  nn::Linear qkv_;
  Tensor q_norm_;  ///< absent in Llama, as is `k_norm_`
  Tensor k_norm_;
  nn::Linear out_;
};

}  // namespace

LinearWeights read_queries(const Reader& reader) {
  const Config& config = reader.config();
  const int64_t halves = config.gated_attention ? 2 : 1;
  LinearWeights layer = reader.weights("self_attn.q_proj", halves * config.query_heads * config.head_dim, config.hidden,
                                       config.attention_bias);
  if (!config.gated_attention) return layer;
  std::vector<RowRange> ranges;
  for (const int64_t begin : gated_order(config)) ranges.push_back({&layer.matrix, begin, begin + config.head_dim});
  layer.matrix = gather_rows(ranges, reader.ctx().threads());
  if (layer.bias) layer.bias = queries_then_gates(layer.bias, config);
  return layer;
}

std::unique_ptr<Mixer> read_attention(const Reader& reader, int64_t window) {
  return std::make_unique<Attention>(reader, reader.config(), window);
}

}  // namespace halfbyte::models::qwen
