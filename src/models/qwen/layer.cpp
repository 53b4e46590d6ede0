#include "models/qwen/layer.h"

#include "nn/fusion.h"

namespace halfbyte::models::qwen {

Layer::Layer(const nn::Loader& loader, const Config& config, int64_t index)
    : eps_(config.eps),
      mixer_norm_(loader.floats("input_layernorm.weight")),
      mixer_(config.is_delta_layer(index)
                 ? load_delta_net(loader, config)
                 : load_attention(loader, config, config.windows.at(static_cast<size_t>(index)))),
      mlp_norm_(loader.floats("post_attention_layernorm.weight")),
      gate_up_(loader.linear("fc1")),
      down_(loader.linear("fc2")) {}

Tensor Layer::forward(Context& ctx, const Tensor& h, const LayerInputs& inputs, const nn::Probe& probe) const {
  const Tensor mixed =
      mixer_->add_to(ctx, h, nn::stage(ctx, probe, "norm1", RowSource::norm(h, mixer_norm_, eps_)), inputs, probe);
  if (!mixed) return {};
  const RowSource x = nn::stage(ctx, probe, "norm2", RowSource::norm(mixed, mlp_norm_, eps_));
  return probe(ctx, "out", nn::add_layer(ctx, probe, "fc2", {mixed}, down_, nn::swiglu(ctx, probe, gate_up_, x)));
}

}  // namespace halfbyte::models::qwen
