#include "models/qwen/delta_net.h"

#include <cmath>

#include "formats/linear_weights.h"
#include "nn/fusion.h"
#include "ops/delta_net.h"

namespace halfbyte::models::qwen {
namespace {

Tensor read_filters(const Reader& reader, const DeltaNetSizes& sizes) {
  const Tensor stored = reader.floats("linear_attn.conv1d.weight", {sizes.channels(), 1, sizes.taps});
  Tensor filters = Tensor::empty({sizes.taps, sizes.channels()}, DType::f32);
  for (int channel = 0; channel < sizes.channels(); ++channel) {
    for (int tap = 0; tap < sizes.taps; ++tap) filters.row<float>(tap)[channel] = stored.row<float>(channel)[tap];
  }
  return filters;
}

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const Reader& reader, const Config& config)
      : eps_(config.eps),
        qkvz_(reader.linear({{"linear_attn.in_proj_qkv", config.delta.channels()},
                             {"linear_attn.in_proj_z", config.delta.value_channels()}},
                            config.hidden, false)),
        rule_(read_delta_rule(reader)),
        norm_(reader.floats("linear_attn.norm.weight", {config.delta.value_dim})),  // alone among the norms, not 1 + w
        out_(reader.linear({{"linear_attn.out_proj", config.hidden}}, config.delta.value_channels(), false)) {}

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

  WeightList weights() override {
    WeightList all{rule_.gates.tensors(), {&qkvz_, &out_}};
    all.tensors.insert(all.tensors.end(), {&rule_.filters, &rule_.decay_rates, &rule_.step_biases, &norm_});
    return all;
  }

 private:
  float eps_;
  nn::Linear qkvz_;
  DeltaNetWeights rule_;
  Tensor norm_;
  nn::Linear out_;
};

}  // namespace

DeltaNetWeights read_delta_rule(const Reader& reader) {
  const DeltaNetSizes& sizes = reader.config().delta;
  // These layers are tiny and steer the whole state, so they run dense however they are stored.
  const auto gate = [&](const char* name) {
    const int64_t hidden = reader.config().hidden;
    Tensor weight = effective_weight(reader.weights(name, sizes.value_heads, hidden), reader.ctx().threads());
    for (const nn::LowRank& update : reader.updates(name, sizes.value_heads, hidden)) nn::merge(update, weight);
    return weight;
  };
  const Tensor gates = join_rows({gate("linear_attn.in_proj_b"), gate("linear_attn.in_proj_a")});
  std::vector<float> rates = reader.floats("linear_attn.A_log", {sizes.value_heads}).floats();
  for (float& rate : rates) rate = std::exp(rate);
  return {sizes, read_filters(reader, sizes), QuantMatrix::dense(gates.to(reader.ctx().dtype())), Tensor::from(rates),
          reader.floats("linear_attn.dt_bias", {sizes.value_heads})};
}

std::unique_ptr<Mixer> read_delta_net(const Reader& reader) {
  return std::make_unique<DeltaNet>(reader, reader.config());
}

}  // namespace halfbyte::models::qwen
