#include "nn/cache.h"

#include "core/scalar.h"

namespace halfbyte::nn {

void Cache::reserve(Context& ctx, int64_t positions) {
  const Extent extent{0, round_up(positions, kCacheGranule)};
  arrange(ctx, {&extent, 1}, 0);
}

}  // namespace halfbyte::nn
