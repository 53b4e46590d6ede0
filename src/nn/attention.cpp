#include "nn/attention.h"

#include "ops/attention.h"

namespace halfbyte::nn {
namespace {

/// Returns q.
Tensor cache_heads(Context& ctx, const Probe& probe, Heads heads, const HeadTransform& transform,
                   const TokenPositions& places, const KvCache& cache) {
  if (probe.wants("k")) {
    ops::transform_heads(ctx, heads, transform);
    heads.q = probe(ctx, "q", heads.q);
    heads.k = probe(ctx, "k", heads.k);
    ops::append_to_cache(ctx, heads, places, cache);
    return heads.q;
  }
  ops::transform_and_append(ctx, heads, transform, places, cache);
  return probe(ctx, "q", heads.q);
}

}  // namespace

Tensor attend_to_cache(Context& ctx, const Probe& probe, const AttentionStep& step, int64_t wanted) {
  const int64_t rows = step.heads.q.rows();
  if (wanted == rows && !probe.is_on()) return ops::attention_step(ctx, step);
  const Tensor q = cache_heads(ctx, probe, step.heads, step.transform, step.places, step.cache);
  if (wanted == 0) return {};
  const auto last = [&](const Tensor& all) { return all.slice_rows(rows - wanted, rows); };
  const TokenPositions places{last(step.places.sequences), last(step.places.positions), step.places.one_run};
  return ops::cached_attention(ctx, last(q), places, step.cache, step.window, step.sinks);
}

}  // namespace halfbyte::nn
