#include <cmath>

#include "models/qwen/layer.h"
#include "nn/fusion.h"
#include "ops/delta_net.h"

namespace halfbyte::models::qwen {
namespace {

Tensor read_filters(const nn::Loader& loader, const DeltaNetSizes& sizes) {
  const Tensor stored = loader.read_floats("linear_attn.conv1d.weight");
  Tensor filters = Tensor::empty({sizes.taps, sizes.channels()}, DType::f32);
  for (int channel = 0; channel < sizes.channels(); ++channel) {
    for (int tap = 0; tap < sizes.taps; ++tap) filters.row<float>(tap)[channel] = stored.row<float>(channel)[tap];
  }
  return filters;
}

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

std::unique_ptr<Mixer> load_delta_net(const nn::Loader& loader, const Config& config) {
  return std::make_unique<DeltaNet>(loader, config);
}

}  // namespace halfbyte::models::qwen
