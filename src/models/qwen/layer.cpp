#include "models/qwen/layer.h"

#include <cmath>

#include "models/qwen/moe.h"
#include "nn/attention.h"
#include "nn/fusion.h"
#include "ops/delta_net.h"

namespace halfbyte::models::qwen {
namespace {

/// Causal grouped-query attention over the last `window` positions, or over all for 0.
class Attention final : public Mixer {
 public:
  Attention(const nn::Loader& loader, const Config& config, int64_t window)
      : head_dim_(config.head_dim),
        queries_(config.query_heads * head_dim_),
        keys_(config.key_heads * head_dim_),
        window_(window),
        eps_(config.eps),
        qkv_(loader.linear("qkv")),
        q_norm_(config.head_norms ? loader.floats("self_attn.q_norm.weight") : Tensor()),
        k_norm_(config.head_norms ? loader.floats("self_attn.k_norm.weight") : Tensor()),
        sinks_(config.sinks ? loader.floats("self_attn.sinks") : Tensor()),
        out_(loader.linear("attention_out")) {}

  Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                const nn::Probe& probe) const override {
    const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", qkv_, x);
    const int64_t first_key = qkv.cols() - 2 * keys_;  // any gates lie between the queries and the keys
    const Heads heads{qkv.slice_cols(0, queries_), qkv.slice_cols(first_key, first_key + keys_),
                      qkv.slice_cols(first_key + keys_, qkv.cols()), head_dim_};
    const HeadTransform transform{q_norm_, k_norm_, eps_, inputs.rotation};
    const Tensor attended =
        nn::attend_to_cache(ctx, probe, {heads, transform, inputs.places, inputs.past, window_, sinks_}, inputs.wanted);
    if (inputs.wanted == 0) return {};

    RowSource mixed = RowSource::plain(probe(ctx, "attention", attended));
    if (first_key > queries_) {
      const Tensor gates = inputs.wanted_rows(qkv).slice_cols(queries_, first_key);
      mixed = nn::stage(ctx, probe, "gated", RowSource::gate(mixed.x, gates));
    }
    return nn::add_layer(ctx, probe, "attention_out", {inputs.wanted_rows(h)}, out_, mixed);
  }

 private:
  int64_t head_dim_;
  int64_t queries_;
  int64_t keys_;
  int64_t window_;
  float eps_;
  nn::Linear qkv_;
  Tensor q_norm_;  ///< absent in Llama, as is `k_norm_`
  Tensor k_norm_;
  Tensor sinks_;  ///< only in gpt-oss
  nn::Linear out_;
};

Tensor read_filters(const nn::Loader& loader, const DeltaNetSizes& sizes) {
  const Tensor stored = loader.read_floats("linear_attn.conv1d.weight");
  Tensor filters = Tensor::empty({sizes.taps, sizes.channels()}, DType::f32);
  for (int channel = 0; channel < sizes.channels(); ++channel) {
    for (int tap = 0; tap < sizes.taps; ++tap) filters.row<float>(tap)[channel] = stored.row<float>(channel)[tap];
  }
  return filters;
}

/// Qwen3.5's gated delta net.
class DeltaNet final : public Mixer {
 public:
  DeltaNet(const nn::Loader& loader, const Config& config)
      : eps_(config.eps),
        qkvz_(loader.linear("qkvz")),
        rule_(read_delta_rule(loader, config)),
        norm_(loader.floats("linear_attn.norm.weight")),
        out_(loader.linear("attention_out")) {
    rule_.gates = loader.place(rule_.gates);
    for (Tensor* tensor : {&rule_.filters, &rule_.decay_rates, &rule_.step_biases}) *tensor = loader.place(*tensor);
  }

  Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                const nn::Probe& probe) const override {
    const auto [qkvz, normed] = nn::apply_layer_keeping_input(ctx, probe, "qkvz", qkvz_, x);
    const Tensor qkv = qkvz.slice_cols(0, rule_.sizes.channels());
    const Tensor z = qkvz.slice_cols(qkv.cols(), qkvz.cols());
    const Tensor mixed = probe(ctx, "delta", ops::delta_net(ctx, qkv, normed, rule_, inputs.places, inputs.state));
    if (inputs.wanted == 0) return {};

    const RowSource gated = RowSource::gated_norm(inputs.wanted_rows(mixed), inputs.wanted_rows(z), norm_, eps_);
    return nn::add_layer(ctx, probe, "attention_out", {inputs.wanted_rows(h)}, out_,
                         nn::stage(ctx, probe, "gated", gated));
  }

 private:
  float eps_;
  nn::Linear qkvz_;
  DeltaNetWeights rule_;
  Tensor norm_;
  nn::Linear out_;
};

std::unique_ptr<Mixer> load_mixer(const nn::Loader& loader, const Config& config, int64_t index) {
  if (config.is_delta_layer(index)) return std::make_unique<DeltaNet>(loader, config);
  return std::make_unique<Attention>(loader, config, config.windows.at(static_cast<size_t>(index)));
}

}  // namespace

DeltaNetWeights read_delta_rule(const nn::Loader& loader, const Config& config) {
  // These layers are tiny and steer the whole state, so they run dense however they are stored.
  const Tensor gates =
      join_rows({loader.read_dense("linear_attn.in_proj_b"), loader.read_dense("linear_attn.in_proj_a")});
  std::vector<float> rates = loader.read_floats("linear_attn.A_log").floats();
  for (float& rate : rates) rate = std::exp(rate);
  return {config.delta, read_filters(loader, config.delta), QuantMatrix::dense(gates.to(loader.context().dtype())),
          Tensor::from(rates), loader.read_floats("linear_attn.dt_bias")};
}

Layer::Layer(const nn::Loader& loader, const Config& config, int64_t index,
             const std::shared_ptr<nn::ExpertCache>& experts)
    : eps_(config.eps),
      mixer_norm_(loader.floats("input_layernorm.weight")),
      mixer_(load_mixer(loader, config, index)),
      mlp_norm_(loader.floats("post_attention_layernorm.weight")) {
  if (config.has_experts(index)) {
    moe_ = load_moe(loader.under("mlp."), config, experts);
  } else {
    gate_up_ = loader.linear("fc1");
    down_ = loader.linear("fc2");
  }
}

Tensor Layer::forward(Context& ctx, const Tensor& h, const LayerInputs& inputs, const nn::Probe& probe) const {
  const Tensor mixed =
      mixer_->add_to(ctx, h, nn::stage(ctx, probe, "norm1", RowSource::norm(h, mixer_norm_, eps_)), inputs, probe);
  if (!mixed) return {};
  const RowSource x = nn::stage(ctx, probe, "norm2", RowSource::norm(mixed, mlp_norm_, eps_));
  if (moe_) return probe(ctx, "out", moe_->add_to(ctx, mixed, x, probe));
  return probe(ctx, "out", nn::add_layer(ctx, probe, "fc2", {mixed}, down_, nn::swiglu(ctx, probe, gate_up_, x)));
}

}  // namespace halfbyte::models::qwen
