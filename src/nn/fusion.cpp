#include "nn/fusion.h"

#include <algorithm>
#include <exception>

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"

namespace halfbyte::nn {
namespace {

/// Abandons a call of `layer`, or of layers that share its pass over the input, before any output is written.
struct RefusedRows : std::exception {
  explicit RefusedRows(const Linear* layer) : layer(layer) {}
  const Linear* layer;
};

/// Calls `use` with the layer as the probe's observer wants it run.
template <class Use>
auto with_observed(Context& ctx, const Probe& probe, std::string_view name, const Linear& own, const RowSource& x,
                   const Use& use, const Residual& residual = {}) {
  const Linear& layer = probe.choose(own, x, name, residual);
  const auto watch = [&](const Tensor& coarseness) {
    if (!probe.accepts_rows(ctx, name, layer, x, coarseness)) throw RefusedRows(&layer);
  };
  while (true) {
    const std::optional<Recipe> recipe = probe.before_layer(ctx, name, layer, x);
    try {
      return recipe ? use(layer.with_recipe(*recipe)) : probe.watches_rows() ? use(layer.watched(watch)) : use(layer);
    } catch (const RefusedRows& refused) {
      if (refused.layer != &layer) throw;
    }
  }
}

}  // namespace

bool take_fusion(Context& ctx, RowSource::Kind producer, bool has_adapter) {
  const Fusions& allowed = ctx.options().fusions;
  const bool is_norm = producer == RowSource::Kind::norm || producer == RowSource::Kind::add_norm;
  if (!(is_norm ? allowed.modulate : allowed.swiglu) || (has_adapter && !allowed.lora_producer)) return false;
  ctx.note_use(is_norm ? kModulateFusion : kSwigluFusion);
  if (has_adapter) ctx.note_use(kLoraProducerFusion);
  return true;
}

RowSource stage(Context& ctx, const Probe& probe, std::string_view name, const RowSource& rows) {
  return probe.wants(name) ? RowSource::plain(probe(ctx, name, ops::materialize(ctx, rows))) : rows;
}

Tensor project(Context& ctx, const Probe& probe, const Linear& layer, const Tensor& x) {
  const RowSource rows = RowSource::plain(x);
  return probe.choose(layer, rows)(ctx, rows);
}

Tensor apply_layer(Context& ctx, const Probe& probe, std::string_view name, const Linear& layer, const RowSource& x) {
  return with_observed(ctx, probe, name, layer, x,
                       [&](const Linear& chosen) { return probe(ctx, name, chosen(ctx, x)); });
}

LayerOutput apply_layer_keeping_input(Context& ctx, const Probe& probe, std::string_view name, const Linear& layer,
                                      const RowSource& x) {
  return with_observed(ctx, probe, name, layer, x, [&](const Linear& chosen) {
    const LayerOutput both = chosen.keeping_input(ctx, x);
    return LayerOutput{probe(ctx, name, both.y), both.input};
  });
}

std::array<Tensor, 2> apply_layers(Context& ctx, const Probe& probe, std::string_view first_name, const Linear& first,
                                   std::string_view second_name, const Linear& second, const RowSource& x) {
  const std::array<Tensor, 2> outputs = with_observed(ctx, probe, first_name, first, x, [&](const Linear& one) {
    return with_observed(ctx, probe, second_name, second, x,
                         [&](const Linear& other) { return one.beside(ctx, other, x); });
  });
  return {probe(ctx, first_name, outputs[0]), probe(ctx, second_name, outputs[1])};
}

Tensor attention(Context& ctx, const Probe& probe, std::string_view name, const Heads& heads,
                 AttentionOptions options) {
  options.mode = probe.before_attention(ctx, name, heads, options);
  return probe(ctx, name, ops::attention(ctx, heads, options));
}

HeadRange::HeadRange(const Heads& all, const AttentionOptions& all_options, int64_t first, int64_t count)
    : begin(first * all.head_dim),
      end(std::min(all.q.cols(), (first + count) * all.head_dim)),
      heads{of(all.q), of(all.k), of(all.v), all.head_dim},
      options(all_options) {
  options.sparsity.gate = of(options.sparsity.gate);
}

Tensor attention_in_place(Context& ctx, const Probe& probe, std::string_view name, const Heads& heads,
                          AttentionOptions options, int64_t heads_at_once) {
  options.mode = probe.before_attention(ctx, name, heads, options);
  for (int64_t first = 0; first < heads.query_heads(); first += heads_at_once) {
    const HeadRange some(heads, options, first, heads_at_once);
    ctx.copy(ops::attention(ctx, some.heads, some.options), some.heads.q);
  }
  return probe(ctx, name, heads.q);
}

Tensor add_layer(Context& ctx, const Probe& probe, std::string_view name, const Residual& residual, const Linear& layer,
                 const RowSource& x, const Tensor& out) {
  const auto add = [&](const Linear& chosen) {
    if (!probe.wants(name)) return chosen.add_to(ctx, residual, x, out);
    return ops::add_residual(ctx, residual, probe(ctx, name, chosen(ctx, x)), out);
  };
  return with_observed(ctx, probe, name, layer, x, add, residual);
}

RowSource swiglu(Context& ctx, const Probe& probe, const Linear& fc1, const RowSource& x) {
  const RowSource activated = with_observed(ctx, probe, "fc1", fc1, x, [&](const Linear& chosen) {
    return probe.wants("fc1") ? RowSource::swiglu(probe(ctx, "fc1", chosen(ctx, x))) : chosen.swiglu(ctx, x);
  });
  return stage(ctx, probe, "activated", activated);
}

}  // namespace halfbyte::nn
