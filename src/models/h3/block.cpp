#include "models/h3/block.h"

#include <algorithm>
#include <utility>

#include "nn/adapter.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "ops/backward.h"
#include "ops/prepare.h"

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

/// base + gate * y, for the y of attention (half 0) or of the MLP (half 1).
Residual residual_of(const Tensor& base, const BlockInputs& inputs, int64_t half) {
  return {base, vectors_of(inputs, half).gate, inputs.adaln_rows};
}

enum Layer : uint8_t { kQkv, kOutProj, kFc1, kFc2 };

}  // namespace

std::vector<Tensor*> BlockLayers::tensors() {
  std::vector<Tensor*> all;
  for (nn::Linear* layer : {&qkv, &out_proj, &fc1, &fc2}) {
    for (Tensor* tensor : layer->tensors()) all.push_back(tensor);
  }
  if (gate) std::ranges::copy(gate->tensors(), std::back_inserter(all));
  return all;
}

std::vector<Tensor*> BlockParams::tensors() {
  std::vector<Tensor*> all{&norm1, &norm2, &q_norm, &k_norm};
  for (nn::Lora* lora : {&qkv, &out_proj, &fc1, &fc2, &gate}) {
    for (Tensor* tensor : nn::tensors_of(*lora)) all.push_back(tensor);
  }
  return all;
}

AttentionOutput room_for_attention(Context& ctx, const Config& config, int64_t rows) {
  return {ctx.empty({rows, config.inner()}, ctx.dtype()), ctx.empty({config.heads, rows}, DType::f32)};
}

Block::Block(const Config& config, BlockLayers layers, BlockParams params)
    : config_(config), layers_(std::move(layers)), params_(std::move(params)) {
  layers_.qkv.set_lora(params_.qkv);
  layers_.out_proj.set_lora(params_.out_proj);
  layers_.fc1.set_lora(params_.fc1);
  layers_.fc2.set_lora(params_.fc2);
  if (layers_.gate) layers_.gate->set_lora(params_.gate);
}

RowSource Block::norm1(const Tensor& x, const BlockInputs& inputs) const {
  return RowSource::norm(x, params_.norm1, config_.norm_eps, vectors_of(inputs, 0).modulation);
}

RowSource Block::norm2(const Tensor& post_attention, const BlockInputs& inputs) const {
  return RowSource::norm(post_attention, params_.norm2, config_.norm_eps, vectors_of(inputs, 1).modulation);
}

Heads Block::bands_of(const Tensor& qkv) const {
  const auto band = [&, inner = config_.inner()](int64_t i) { return qkv.slice_cols(i * inner, (i + 1) * inner); };
  return {band(0), band(1), band(2), config_.head_dim};
}

HeadTransform Block::head_transform(const BlockInputs& inputs) const {
  return {params_.q_norm, params_.k_norm, config_.qk_norm_eps, inputs.rotation};
}

Tensor Block::attend(Context& ctx, const RowSource& normed, const BlockInputs& inputs, const nn::Probe& probe) const {
  const RowSource x = nn::stage(ctx, probe, "norm1", normed);
  const auto [qkv, gate] = layers_.gate && inputs.sparsity.method == SparseMethod::vsa
                               ? nn::apply_layers(ctx, probe, "qkv", layers_.qkv, "gate_compress", *layers_.gate, x)
                               : std::array{nn::apply_layer(ctx, probe, "qkv", layers_.qkv, x), Tensor()};
  AttentionOptions options{head_transform(inputs), inputs.attention, inputs.sparsity};
  options.sparsity.gate = gate;
  if (inputs.parts && probe.takes_parts())
    return nn::attention_in_place(ctx, probe, "mixed", bands_of(qkv), options, inputs.parts.heads);
  return nn::attention(ctx, probe, "mixed", bands_of(qkv), options);
}

Tensor Block::finish(Context& ctx, const Tensor& x, Tensor mixed, const BlockInputs& inputs, const nn::Probe& probe,
                     const Tensor& out) const {
  // Intermediates are temporaries, so that each returns to the arena at the end of its line.
  const Tensor sum = nn::add_layer(ctx, probe, "attention", residual_of(x, inputs, 0), layers_.out_proj,
                                   RowSource::plain(std::exchange(mixed, {})), out);
  const Tensor post_attention = probe(ctx, "post_attention", sum);
  const RowSource activated =
      nn::swiglu(ctx, probe, layers_.fc1, nn::stage(ctx, probe, "norm2", norm2(post_attention, inputs)));
  const Residual residual = residual_of(post_attention, inputs, 1);
  return probe(ctx, "out", nn::add_layer(ctx, probe, "fc2", residual, layers_.fc2, activated, sum));
}

Tensor Block::forward(Context& ctx, const Tensor& x, const BlockInputs& inputs, const nn::Probe& probe,
                      const Tensor& out) const {
  Tensor mixed = attend(ctx, norm1(x, inputs), inputs, probe);
  if (!inputs.parts || !probe.takes_parts()) return finish(ctx, x, std::move(mixed), inputs, probe, out);
  Tensor result = out ? out : ctx.empty(x.shape(), x.dtype());
  probe.in_parts(x.rows(), inputs.parts.rows, [&](const nn::Probe& own, int64_t begin, int64_t end) {
    finish(ctx, x.slice_rows(begin, end), ctx.upload(mixed.slice_rows(begin, end)),
           {inputs.adaln, inputs.adaln_rows.slice_rows(begin, end)}, own, result.slice_rows(begin, end));
  });
  return result;
}

Tensor Block::forward_keeping(Context& ctx, const KeptStages& kept, const BlockInputs& inputs,
                              const Tensor& out) const {
  if (!kept.attended.out) return forward(ctx, kept.x, inputs, {}, out);
  {
    const Heads heads = bands_of(layers_.qkv(ctx, norm1(kept.x, inputs)));
    ops::transform_heads(ctx, heads, head_transform(inputs));
    ops::attention(ctx, heads, {.log_sums = kept.attended.log_sums}, kept.attended.out);
  }
  return finish(ctx, kept.x, kept.attended.out, inputs, {}, out);
}

Block::Projected Block::project(Context& ctx, const Tensor& x, const BlockInputs& inputs) const {
  const Heads raw = bands_of(layers_.qkv(ctx, norm1(x, inputs)));
  const Heads transformed{ctx.upload(raw.q), ctx.upload(raw.k), raw.v, raw.head_dim};
  ops::transform_heads(ctx, transformed, head_transform(inputs));
  return {raw, transformed};
}

Tensor Block::mlp_backward(Context& ctx, const Tensor& post_attention, const BlockInputs& inputs, const Tensor& dy,
                           const BlockGradients& gradients) const {
  const RowSource norm = norm2(post_attention, inputs);
  const RowSource normed = RowSource::plain(ops::materialize(ctx, norm));
  const Tensor fc1 = layers_.fc1(ctx, normed);
  const Tensor d_activated =
      layers_.fc2.backward(ctx, ops::gate_backward(ctx, residual_of(post_attention, inputs, 1), dy),
                           RowSource::swiglu(fc1), gradients[kFc2]);
  const Tensor d_fc1 = ops::swiglu_backward(ctx, fc1, d_activated);
  return ops::norm_backward(ctx, norm, layers_.fc1.backward(ctx, d_fc1, normed, gradients[kFc1]), dy);
}

Tensor Block::attend_backward(Context& ctx, const Projected& heads, const AttentionOutput& attended,
                              const BlockInputs& inputs, const Tensor& d_mixed) const {
  Tensor d_qkv = ctx.empty({d_mixed.rows(), 3 * config_.inner()}, d_mixed.dtype());
  ops::attention_backward(ctx, heads.transformed, attended, d_mixed, bands_of(d_qkv));
  ops::transform_heads_backward(ctx, heads.raw, head_transform(inputs), bands_of(d_qkv));
  return d_qkv;
}

Tensor Block::backward(Context& ctx, const KeptStages& kept, const BlockInputs& inputs, const Tensor& dy,
                       const BlockGradients& gradients) const {
  // The heads are large, so they come before the MLP's turn only if attention's output must be made from them.
  const bool was_kept = static_cast<bool>(kept.attended.out);
  Projected heads = was_kept ? Projected{} : project(ctx, kept.x, inputs);
  const AttentionOutput attended = was_kept ? kept.attended : ops::attention_with_log_sums(ctx, heads.transformed);
  const RowSource mixed = RowSource::plain(attended.out);
  const Residual residual = residual_of(kept.x, inputs, 0);

  const Tensor d_post = mlp_backward(ctx, layers_.out_proj.add_to(ctx, residual, mixed), inputs, dy, gradients);
  const Tensor d_mixed =
      layers_.out_proj.backward(ctx, ops::gate_backward(ctx, residual, d_post), mixed, gradients[kOutProj]);
  if (was_kept) heads = project(ctx, kept.x, inputs);
  const Tensor d_qkv = attend_backward(ctx, std::exchange(heads, {}), attended, inputs, d_mixed);
  const RowSource norm = norm1(kept.x, inputs);
  return ops::norm_backward(ctx, norm, layers_.qkv.backward(ctx, d_qkv, norm, gradients[kQkv]), d_post);
}

}  // namespace halfbyte::models::h3
