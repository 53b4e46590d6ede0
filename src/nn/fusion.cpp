#include "nn/fusion.h"

#include "ops/elementwise.h"
#include "ops/prepare.h"

namespace halfbyte::nn {

bool take_fusion(Context& ctx, RowSource::Kind producer, bool has_adapter) {
  const Fusions& allowed = ctx.options().fusions;
  const bool is_norm = producer == RowSource::Kind::norm;
  if (!(is_norm ? allowed.modulate : allowed.swiglu) || (has_adapter && !allowed.lora_producer)) return false;
  ctx.note_use(is_norm ? kModulateFusion : kSwigluFusion);
  if (has_adapter) ctx.note_use(kLoraProducerFusion);
  return true;
}

RowSource stage(Context& ctx, const Probe& probe, std::string_view name, const RowSource& rows) {
  return probe.wants(name) ? RowSource::plain(probe(ctx, name, ops::materialize(ctx, rows))) : rows;
}

Tensor add_layer(Context& ctx, const Probe& probe, std::string_view name, const Residual& residual, const Linear& layer,
                 const RowSource& x, const Tensor& out) {
  if (!probe.wants(name)) return layer.add_to(ctx, residual, x, out);
  return ops::add_residual(ctx, residual, probe(ctx, name, layer(ctx, x)), out);
}

RowSource swiglu(Context& ctx, const Probe& probe, const Linear& fc1, const RowSource& x) {
  const RowSource activated =
      probe.wants("fc1") ? RowSource::swiglu(probe(ctx, "fc1", fc1(ctx, x))) : fc1.swiglu(ctx, x);
  return stage(ctx, probe, "activated", activated);
}

}  // namespace halfbyte::nn
