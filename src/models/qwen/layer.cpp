#include "models/qwen/layer.h"

#include "core/error.h"
#include "models/qwen/attention.h"
#include "models/qwen/delta_net.h"
#include "nn/fusion.h"

namespace halfbyte::models::qwen {

Layer::Layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, const std::string& root,
             int64_t index)
    : Layer(Reader(ctx, checkpoint, config, cat(root, "layers.", index, ".")), config, index) {}

Layer::Layer(const Reader& reader, const Config& config, int64_t index)
    : eps_(config.eps),
      mixer_norm_(reader.gain("input_layernorm", config.hidden)),
      mixer_(config.is_delta_layer(index) ? read_delta_net(reader)
                                          : read_attention(reader, config.windows.at(static_cast<size_t>(index)))),
      mlp_norm_(reader.gain("post_attention_layernorm", config.hidden)),
      gate_up_(reader.linear({{"mlp.gate_proj", config.intermediate}, {"mlp.up_proj", config.intermediate}},
                             config.hidden, config.mlp_bias)),
      down_(reader.linear({{"mlp.down_proj", config.hidden}}, config.intermediate, config.mlp_bias)) {}

Tensor Layer::forward(Context& ctx, const Tensor& h, const LayerInputs& inputs, const nn::Probe& probe) const {
  const Tensor mixed =
      mixer_->add_to(ctx, h, nn::stage(ctx, probe, "norm1", RowSource::norm(h, mixer_norm_, eps_)), inputs, probe);
  if (!mixed) return {};
  const RowSource x = nn::stage(ctx, probe, "norm2", RowSource::norm(mixed, mlp_norm_, eps_));
  return probe(ctx, "out", nn::add_layer(ctx, probe, "fc2", {mixed}, down_, nn::swiglu(ctx, probe, gate_up_, x)));
}

WeightList Layer::weights() {
  WeightList all = mixer_->weights();
  all.tensors.insert(all.tensors.end(), {&mixer_norm_, &mlp_norm_});
  all.linears.insert(all.linears.end(), {&gate_up_, &down_});
  return all;
}

std::vector<Tensor*> Layer::tensors() {
  WeightList all = weights();
  std::erase_if(all.tensors, [](const Tensor* tensor) { return !*tensor; });
  for (nn::Linear* linear : all.linears) {
    for (Tensor* tensor : linear->tensors()) all.tensors.push_back(tensor);
  }
  return all.tensors;
}

void Layer::move_to(Device device) {
  const WeightList all = weights();
  for (Tensor* tensor : all.tensors) *tensor = tensor->to(device);
  for (nn::Linear* linear : all.linears) linear->move_to(device);
}

int64_t Layer::bytes() {
  int64_t total = 0;
  for (const Tensor* tensor : tensors()) total += tensor->bytes();
  return total;
}

std::vector<Recipe> Layer::recipes() {
  std::vector<Recipe> all;
  for (const nn::Linear* linear : weights().linears) {
    for (const Recipe recipe : linear->recipes()) all.push_back(recipe);
  }
  return all;
}

}  // namespace halfbyte::models::qwen
