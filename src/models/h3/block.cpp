#include "models/h3/block.h"

#include <utility>

#include "nn/adapter.h"
#include "nn/fusion.h"

namespace halfbyte::models::h3 {
namespace {

/// The AdaLN vectors of attention (half 0) or of the MLP (half 1).
struct HalfVectors {
  Modulation modulation{};
  Tensor gate{};
};

HalfVectors vectors_of(const BlockInputs& inputs, int64_t half) {
  if (!inputs.adaln) return {};
  const int64_t width = inputs.adaln.cols() / kBlockVectors;
  const auto vector = [&](int64_t index) {
    return inputs.adaln.slice_cols((3 * half + index) * width, (3 * half + index + 1) * width);
  };
  return {{.scale = vector(1), .shift = vector(0), .table_rows = inputs.adaln_rows}, vector(2)};
}

}  // namespace

std::vector<Tensor*> BlockLayers::tensors() {
  std::vector<Tensor*> all;
  for (nn::Linear* layer : {&qkv, &out_proj, &fc1, &fc2}) {
    for (Tensor* tensor : layer->tensors()) all.push_back(tensor);
  }
  return all;
}

std::vector<Tensor*> BlockFittings::tensors() {
  std::vector<Tensor*> all{&norm1, &norm2, &q_norm, &k_norm};
  for (nn::Branch* branch : {&qkv, &out_proj, &fc1, &fc2}) {
    for (Tensor* tensor : nn::tensors_of(*branch)) all.push_back(tensor);
  }
  return all;
}

Block::Block(const Config& config, BlockLayers layers, BlockFittings fittings)
    : config_(config), layers_(std::move(layers)), fittings_(std::move(fittings)) {
  layers_.qkv.set_branch(fittings_.qkv);
  layers_.out_proj.set_branch(fittings_.out_proj);
  layers_.fc1.set_branch(fittings_.fc1);
  layers_.fc2.set_branch(fittings_.fc2);
}

Tensor Block::attend(Context& ctx, const RowSource& norm1, const BlockInputs& inputs, const nn::Probe& probe) const {
  const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", layers_.qkv, nn::stage(ctx, probe, "norm1", norm1));
  const auto band = [&, inner = config_.inner()](int64_t i) { return qkv.slice_cols(i * inner, (i + 1) * inner); };
  return nn::attention(ctx, probe, "mixed", {band(0), band(1), band(2), config_.head_dim},
                       {fittings_.q_norm, fittings_.k_norm, config_.qk_norm_eps, inputs.rotation}, inputs.attention);
}

Tensor Block::forward(Context& ctx, const Tensor& x, const BlockInputs& inputs, const nn::Probe& probe,
                      const Tensor& out) const {
  // Intermediates are temporaries, so that each returns to the arena at the end of its line.
  const HalfVectors first = vectors_of(inputs, 0);
  const RowSource norm1 = RowSource::norm(x, fittings_.norm1, config_.norm_eps, first.modulation);
  const Tensor sum = nn::add_layer(ctx, probe, "attention", {x, first.gate, inputs.adaln_rows}, layers_.out_proj,
                                   RowSource::plain(attend(ctx, norm1, inputs, probe)), out);
  const Tensor post_attention = probe(ctx, "post_attention", sum);

  const HalfVectors second = vectors_of(inputs, 1);
  const RowSource norm2 = RowSource::norm(post_attention, fittings_.norm2, config_.norm_eps, second.modulation);
  const RowSource activated = nn::swiglu(ctx, probe, layers_.fc1, nn::stage(ctx, probe, "norm2", norm2));
  const Residual residual{post_attention, second.gate, inputs.adaln_rows};
  return probe(ctx, "out", nn::add_layer(ctx, probe, "fc2", residual, layers_.fc2, activated, sum));
}

}  // namespace halfbyte::models::h3
