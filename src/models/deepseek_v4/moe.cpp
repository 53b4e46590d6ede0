#include "models/deepseek_v4/moe.h"

#include <algorithm>

#include "core/error.h"
#include "io/layer_reader.h"
#include "nn/load_linear.h"
#include "ops/experts.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

using Parts = std::initializer_list<const char*>;

std::vector<std::string> stored_names(const Reader& reader, const Config& config, Parts parts) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < config.experts; ++expert) {
    for (const char* part : parts) names.push_back(reader.stored_name(cat("experts.", expert, ".", part)));
  }
  return names;
}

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

nn::ExpertSource describe_experts(const Reader& reader, const Config& config, Parts parts, int64_t rows, int64_t cols) {
  const io::Checkpoint& checkpoint = reader.checkpoint();
  Context& ctx = reader.context();
  const std::vector<std::string> names = stored_names(reader, config, parts);
  nn::ExpertSource source{config.experts, std::ssize(parts), rows, cols, checkpoint.info(names[0]).format};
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
  source.read = [checkpoint, names, rows, cols, count = source.parts](Context& user, int64_t expert, int64_t part) {
    return nn::read_matrix(user, checkpoint, {names[expert * count + part], rows}, cols);
  };
  return source;
}

nn::ExpertLinear load_experts(const Reader& reader, nn::ExpertSource source,
                              const std::shared_ptr<nn::ExpertCache>& cache) {
  nn::ExpertLinear layer(reader.context(), std::move(source), cache);
  reader.count(layer.bytes(), layer.recipe());
  return layer;
}

/// A choice turns on small differences between scores, so the router's input is never quantised.
nn::Linear load_gate(const Reader& reader, const Config& config, const LayerConfig& layer) {
  LinearWeights weights = reader.weights("gate", config.experts, config.hidden);
  require(!weights.bias || !layer.hashed, reader.checkpoint().path(), ": ", reader.stored_name("gate.bias"),
          " belongs to a learned router, but config.json gives this layer a hash table");
  weights.bias = {};  // in DeepSeek's names, the bias of the choice looks like the layer's own
  weights.full_precision = true;
  return reader.place({weights});
}

Tensor read_hash_table(const Reader& reader, const Config& config) {
  const io::Checkpoint& checkpoint = reader.checkpoint();
  const std::string name = reader.stored_name("gate.tid2eid");
  const Tensor stored = checkpoint.tensor(name, {config.vocabulary, config.experts_per_token});
  if (stored.dtype() != DType::i64 && stored.dtype() != DType::i32)
    checkpoint.files().refuse(name, " is ", name_of(stored.dtype()), ", but experts' numbers are i64 or i32");
  std::vector<int32_t> table;
  for (const float expert : stored.floats()) {
    if (expert < 0 || expert >= static_cast<float>(config.experts))
      checkpoint.files().refuse(name, " names the expert ", expert, ", but the model has ", config.experts);
    table.push_back(static_cast<int32_t>(expert));
  }
  return Tensor::from(table, stored.shape());
}

Router load_router(const Reader& reader, const Config& config, const LayerConfig& layer) {
  Router router{config.experts_per_token, config.routed_scale};
  if (layer.hashed) {
    router.table = reader.place(read_hash_table(reader, config));
  } else {
    router.bias = reader.floats("gate.bias", {config.experts});
  }
  return router;
}

Tensor dense_weights(Context& ctx, const Routing& routing, int64_t experts) {
  const Tensor chosen = ctx.download(routing.experts);
  const Tensor weights = ctx.download(routing.weights);
  const Tensor dense = Tensor::zeros({chosen.rows(), experts}, DType::f32);
  for (int64_t pair = 0; pair < chosen.size(); ++pair)
    dense.row<float>(pair / chosen.cols())[chosen.data<int32_t>()[pair]] += weights.data<float>()[pair];
  return ctx.upload(dense);
}

}  // namespace

std::vector<std::string> routed_layers(const Reader& reader, const Config& config) {
  return stored_names(reader, config, {"w1", "w3", "w2"});
}

Moe::Moe(const Reader& reader, const Config& config, const LayerConfig& layer,
         const std::shared_ptr<nn::ExpertCache>& cache)
    : limit_(config.swiglu_limit),
      gate_(load_gate(reader, config, layer)),
      router_(load_router(reader, config, layer)),
      gate_up_(load_experts(reader, describe_experts(reader, config, {"w1", "w3"}, config.intermediate, config.hidden),
                            cache)),
      down_(load_experts(reader, describe_experts(reader, config, {"w2"}, config.hidden, config.intermediate), cache)),
      shared_gate_up_(reader.under("shared_experts.")
                          .linear({{"w1", config.intermediate}, {"w3", config.intermediate}}, config.hidden)),
      shared_down_(reader.under("shared_experts.").linear({{"w2", config.hidden}}, config.intermediate)) {}

Routing Moe::route(Context& ctx, const Tensor& x, const Tensor& ids, const nn::Probe& probe) const {
  const Tensor logits = gate_(ctx, RowSource::plain(x), ctx.empty({x.rows(), gate_.outputs()}, DType::f32));
  Routing routing = ops::route(ctx, logits, router_, ids);
  if (const Tensor kept = probe(ctx, "expert_choices", routing.experts); kept.data() != routing.experts.data())
    routing = ops::route(ctx, logits, {.count = router_.count, .scale = router_.scale, .table = kept});
  if (probe.wants("router")) probe(ctx, "router", dense_weights(ctx, routing, logits.cols()));
  return routing;
}

Tensor Moe::forward(Context& ctx, const Tensor& x, const Tensor& ids, const nn::Probe& probe) const {
  const Routing routing = route(ctx, x, ids, probe);
  const nn::Dispatch dispatch = gate_up_.dispatch(ctx, routing);
  const Tensor activated = ops::clamped_swiglu(ctx, gate_up_(ctx, x, dispatch), limit_);
  const Tensor routed = down_(ctx, activated, dispatch);
  const Tensor shared_activated = ops::clamped_swiglu(ctx, shared_gate_up_(ctx, RowSource::plain(x)), limit_);
  const Tensor shared = shared_down_(ctx, RowSource::plain(shared_activated));
  return probe(ctx, "moe_out", ops::combine_experts(ctx, routed, routing, shared));
}

}  // namespace halfbyte::models::deepseek_v4
