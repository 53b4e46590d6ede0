#include "nn/cache.h"

#include "core/scalar.h"
#include "ops/attention.h"

namespace halfbyte::nn {

void Cache::reserve(Context& ctx, int64_t positions) {
  const Extent extent{0, round_up(positions, kCacheGranule)};
  arrange(ctx, {&extent, 1}, 0);
}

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

}  // namespace halfbyte::nn
