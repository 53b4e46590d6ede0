#include "nn/moe.h"

#include <algorithm>
#include <utility>

#include "io/layer_reader.h"
#include "nn/direct_upload.h"
#include "nn/fusion.h"
#include "nn/stored_experts.h"
#include "ops/elementwise.h"
#include "ops/experts.h"

namespace halfbyte::nn {
namespace {

void require_shared_input(const io::Checkpoint& checkpoint, const io::StoredLayer& layer) {
  const io::LayerInfo& info = layer.info;
  if ((info.has_bias && info.experts == 0) || info.has_pre_quant_scale || info.rotation_group != 0 ||
      info.rotation_rounds > 0) {
    checkpoint.files().refuse(layer.codes, " has a bias, a pre_quant_scale or a rotation, which routed experts ",
                              "cannot have: they share their input");
  }
}

/// So that a streamed expert is refused when the model loads and not when a token first needs it.
void check_expert(const io::Checkpoint& checkpoint, const io::StoredLayer& layer, int64_t rows, int64_t cols) {
  const io::LayerInfo& info = layer.info;
  if (info.rows != rows || info.cols != cols || info.experts != 0) {
    checkpoint.files().refuse(layer.codes, " holds a matrix of the shape ", layer.stacked({info.rows, info.cols}),
                              ", but the model needs ", Shape{rows, cols});
  }
}

void add_layer(Context& ctx, const io::Checkpoint& checkpoint, const io::StoredLayer& layer, ExpertSource& source) {
  require_shared_input(checkpoint, layer);
  if (layer.info.format != source.format) source.format = Format::dense;
  source.matrix_bytes = std::max(source.matrix_bytes, layer.info.resident_bytes / layer.matrices());
  source.full_precision |= layer.info.full_precision;
  if (ctx.options().precision != Precision::w4a4) return;
  // The largest is the one that clips no expert's input.
  for (int64_t expert = 0; expert < layer.matrices(); ++expert) {
    source.input_scale =
        std::max(source.input_scale, io::LayerReader(checkpoint.files(), layer, expert, ctx.threads()).input_scale());
  }
}

ExpertSource describe_stack(Context& ctx, const io::Checkpoint& checkpoint, const TensorSpec& spec) {
  io::StoredLayer layer = stored_layer(checkpoint, spec);
  ExpertSource source{spec.shape[0], 1, spec.shape[1], spec.shape[2], layer.info.format};
  add_layer(ctx, checkpoint, layer, source);
  if (layer.info.has_bias)
    source.biases = checkpoint.floats(std::exchange(layer.bias, ""), {source.experts, source.rows});
  if (checkpoint.has_layer(layer.name))
    source.stored = StoredExperts::find(checkpoint, {&checkpoint.stored(layer.name)}, source.rows, source.cols);
  source.read = [checkpoint, layer, rows = source.rows, cols = source.cols](Context& user, int64_t expert,
                                                                            int64_t /*part*/) {
    const io::LayerReader reader(checkpoint.files(), layer, expert, user.threads(), io::Codes::copied);
    QuantMatrix matrix = reader.whole(rows, cols).matrix;
    for (const std::string& name : layer.tensors()) checkpoint.files().file_of(name).require_unchanged();
    return matrix;
  };
  return source;
}

Tensor dense_weights(Context& ctx, const Routing& routing, int64_t experts) {
  const Tensor chosen = ctx.download(routing.experts);
  const Tensor weights = ctx.download(routing.weights);
  const Tensor dense = Tensor::zeros({chosen.rows(), experts}, DType::f32);
  for (int64_t pair = 0; pair < chosen.size(); ++pair)
    dense.row<float>(pair / chosen.cols())[chosen.data<int32_t>()[pair]] += weights.data<float>()[pair];
  return ctx.upload(dense);
}

Routing route(Context& ctx, Router router, const Tensor& logits, const Tensor& ids, const Probe& probe) {
  Routing routing = ops::route(ctx, logits, router, ids);
  if (const Tensor kept = probe(ctx, "expert_choices", routing.experts); kept.data() != routing.experts.data()) {
    router.table = kept;
    routing = ops::route(ctx, logits, router);
  }
  if (probe.wants("router")) probe(ctx, "router", dense_weights(ctx, routing, logits.cols()));
  return routing;
}

Tensor shared_expert(Context& ctx, const Moe& moe, const Tensor& x, const Probe& probe) {
  if (moe.shared_down.outputs() == 0) {
    Tensor zeros = ctx.empty(x.shape(), x.dtype());
    ctx.fill_zero(zeros);
    return zeros;
  }
  const Tensor both = project(ctx, probe, moe.shared_gate_up, x);
  return project(ctx, probe, moe.shared_down, ops::clamped_swiglu(ctx, both, moe.swiglu));
}

Tensor mix_in_steps(Context& ctx, const Moe& moe, const Tensor& x, const Tensor& logits, const Tensor& ids,
                    const Probe& probe) {
  const int64_t experts = logits.cols() - (moe.gates_shared ? 1 : 0);
  const Routing routing = route(ctx, moe.router, logits.slice_cols(0, experts), ids, probe);
  const Dispatch dispatch = moe.gate_up.dispatch(ctx, routing);
  const auto apply = [&](const ExpertLinear& layer, const Tensor& rows, bool is_per_pair) {
    return probe.choose(layer, {rows, routing.experts, is_per_pair})(ctx, rows, dispatch);
  };
  const Tensor both = apply(moe.gate_up, x, false);
  if (moe.gate_up_lora) moe.gate_up_lora->add_to(ctx, both, x, dispatch);
  const Tensor activated = ops::clamped_swiglu(ctx, both, moe.swiglu);
  const Tensor routed = apply(moe.down, activated, true);
  if (moe.down_lora) moe.down_lora->add_to(ctx, routed, activated, dispatch);
  const Tensor shared_gate = moe.gates_shared ? logits.slice_cols(experts, experts + 1) : Tensor();
  return probe(ctx, "moe_out",
               ops::combine_experts(ctx, routed, routing, shared_expert(ctx, moe, x, probe), shared_gate));
}

/// True if every expert is on the device, and is only matrices that read their input as it is.
bool is_bare(const Context& ctx, const Moe& moe) {
  const bool has_bare_shared = moe.shared_gate_up.bare_matrix() != nullptr && moe.shared_down.bare_matrix() != nullptr;
  return ctx.options().precision == Precision::w4a16 && moe.gate_up.resident() != nullptr &&
         moe.down.resident() != nullptr && !moe.gate_up_lora && !moe.down_lora &&
         (has_bare_shared || moe.shared_down.outputs() == 0);
}

}  // namespace

ExpertSource describe_experts(Context& ctx, const io::Checkpoint& checkpoint,
                              const std::vector<const TensorSpec*>& specs, int64_t parts) {
  const TensorSpec& first = *specs.at(0);
  if (first.is_stack()) return describe_stack(ctx, checkpoint, first);
  const int64_t rows = first.shape[0];
  const int64_t cols = first.shape[1];
  ExpertSource source{std::ssize(specs) / parts, parts, rows, cols, checkpoint.info(first.stored_name()).format};
  std::vector<std::string> names;
  std::vector<const io::StoredLayer*> layers;
  for (const TensorSpec* spec : specs) {
    const io::StoredLayer& layer = checkpoint.stored(names.emplace_back(spec->stored_name()));
    check_expert(checkpoint, layer, rows, cols);
    add_layer(ctx, checkpoint, layer, source);
    layers.push_back(&layer);
  }
  source.names = names;
  source.stored = StoredExperts::find(checkpoint, layers, rows, cols);
  source.read = [checkpoint, names, rows, cols, parts](Context& user, int64_t expert, int64_t part) {
    return read_matrix(user, checkpoint, {names[expert * parts + part], rows}, cols);
  };
  return source;
}

Tensor Moe::forward(Context& ctx, const Tensor& x, const Tensor& ids, const Probe& probe) const {
  const Tensor logits = gate(ctx, RowSource::plain(x), ctx.empty({x.rows(), gate.outputs()}, DType::f32));
  return mix_in_steps(ctx, *this, x, logits, ids, probe);
}

Tensor Moe::add_to(Context& ctx, const Tensor& base, const RowSource& x, const Probe& probe) const {
  const auto [logits, rows] = gate.keeping_input(ctx, x, ctx.empty({x.rows(), gate.outputs()}, DType::f32));
  Tensor out = ctx.empty(base.shape(), base.dtype());
  if (!probe.is_on() && is_bare(ctx, *this) &&
      ops::try_mix_experts(ctx, {rows, logits, router, *gate_up.resident(), *down.resident(),
                                 shared_gate_up.bare_matrix(), shared_down.bare_matrix(), swiglu, base, out}))
    return out;
  return ops::add_residual(ctx, {base}, mix_in_steps(ctx, *this, rows, logits, {}, probe), out);
}

}  // namespace halfbyte::nn
