#include "nn/moe.h"

#include <algorithm>

#include "io/layer_reader.h"
#include "nn/direct_upload.h"
#include "nn/fusion.h"
#include "ops/experts.h"

namespace halfbyte::nn {
namespace {

/// From headers, so that a streamed expert is refused when the model loads and not when a token first needs it.
void check_expert(const io::Checkpoint& checkpoint, const io::StoredLayer& layer, int64_t rows, int64_t cols) {
  const io::LayerInfo& info = layer.info;
  if (info.rows != rows || info.cols != cols || info.experts != 0) {
    checkpoint.files().refuse(layer.codes, " holds a matrix of the shape ", layer.stacked({info.rows, info.cols}),
                              ", but the model needs ", Shape{rows, cols});
  }
  if (info.has_bias || info.has_pre_quant_scale || info.rotation_group != 0 || info.rotation_rounds > 0) {
    checkpoint.files().refuse(layer.codes, " has a bias, a pre_quant_scale or a rotation, which routed experts ",
                              "cannot have: they share their input");
  }
}

Tensor dense_weights(Context& ctx, const Routing& routing, int64_t experts) {
  const Tensor chosen = ctx.download(routing.experts);
  const Tensor weights = ctx.download(routing.weights);
  const Tensor dense = Tensor::zeros({chosen.rows(), experts}, DType::f32);
  for (int64_t pair = 0; pair < chosen.size(); ++pair)
    dense.row<float>(pair / chosen.cols())[chosen.data<int32_t>()[pair]] += weights.data<float>()[pair];
  return ctx.upload(dense);
}

Routing route(Context& ctx, const Moe& moe, const Tensor& x, const Tensor& ids, const Probe& probe) {
  const Tensor logits = moe.gate(ctx, RowSource::plain(x), ctx.empty({x.rows(), moe.gate.outputs()}, DType::f32));
  Routing routing = ops::route(ctx, logits, moe.router, ids);
  if (const Tensor kept = probe(ctx, "expert_choices", routing.experts); kept.data() != routing.experts.data())
    routing = ops::route(ctx, logits, {.count = moe.router.count, .scale = moe.router.scale, .table = kept});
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
  return project(ctx, probe, moe.shared_down, ops::clamped_swiglu(ctx, both, moe.swiglu_limit));
}

}  // namespace

ExpertSource describe_experts(Context& ctx, const io::Checkpoint& checkpoint, const std::vector<std::string>& names,
                              int64_t parts, int64_t rows, int64_t cols) {
  ExpertSource source{std::ssize(names) / parts, parts, rows, cols, checkpoint.info(names[0]).format};
  for (const std::string& name : names) {
    const io::StoredLayer& layer = checkpoint.stored(name);
    check_expert(checkpoint, layer, rows, cols);
    if (layer.info.format != source.format) source.format = Format::dense;
    source.matrix_bytes = std::max(source.matrix_bytes, layer.info.resident_bytes);
    source.full_precision |= layer.info.full_precision;
    if (ctx.options().precision != Precision::w4a4) continue;
    // The largest is the one that clips no expert's input.
    source.input_scale =
        std::max(source.input_scale, io::LayerReader(checkpoint.files(), layer, 0, ctx.threads()).input_scale());
  }
  source.names = names;
  source.read = [checkpoint, names, rows, cols, parts](Context& user, int64_t expert, int64_t part) {
    return read_matrix(user, checkpoint, {names[expert * parts + part], rows}, cols);
  };
  return source;
}

Tensor Moe::forward(Context& ctx, const Tensor& x, const Tensor& ids, const Probe& probe) const {
  const Routing routing = route(ctx, *this, x, ids, probe);
  const Dispatch dispatch = gate_up.dispatch(ctx, routing);
  const auto apply = [&](const ExpertLinear& layer, const Tensor& rows, bool is_per_pair) {
    return probe.choose(layer, {rows, routing.experts, is_per_pair})(ctx, rows, dispatch);
  };
  const Tensor activated = ops::clamped_swiglu(ctx, apply(gate_up, x, false), swiglu_limit);
  const Tensor routed = apply(down, activated, true);
  return probe(ctx, "moe_out", ops::combine_experts(ctx, routed, routing, shared_expert(ctx, *this, x, probe)));
}

}  // namespace halfbyte::nn
