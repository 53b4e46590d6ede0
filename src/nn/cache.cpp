#include "nn/cache.h"

#include "core/error.h"

namespace halfbyte::nn {

void AttentionCache::grow(Context& ctx, int64_t capacity) {
  HB_ASSERT(capacity > capacity_);
  const int64_t heads = sizes_.sequences * sizes_.key_heads;
  const Tensor larger =
      Tensor::empty({2 * sizes_.layers * heads, capacity * sizes_.head_dim}, ctx.dtype(), ctx.device());
  // A kernel may read a whole tile and weigh the unwritten positions by zero, which would not silence a stray NaN.
  ctx.fill_zero(larger);
  if (storage_) ctx.copy(storage_, larger.slice_cols(0, storage_.cols()));
  ctx.synchronize();
  storage_ = larger;
  capacity_ = capacity;

  const auto part = [&](int64_t index) {
    return storage_.slice_rows(index * heads, (index + 1) * heads)
        .reshape({sizes_.sequences, sizes_.key_heads, capacity, sizes_.head_dim});
  };
  layers_.clear();
  for (int64_t layer = 0; layer < sizes_.layers; ++layer) layers_.push_back({part(2 * layer), part(2 * layer + 1)});
}

}  // namespace halfbyte::nn
