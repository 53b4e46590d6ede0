#include "models/deepseek_v4/attention_cache.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "ops/indexed_attention.h"

namespace halfbyte::models::deepseek_v4 {

AttentionCache::AttentionCache(Config config, LayerConfig layer, int64_t sequences)
    : config_(std::move(config)), layer_(layer), sequences_(sequences) {}

void AttentionCache::grow(Context& ctx, int64_t capacity) {
  HB_ASSERT(capacity > capacity_);
  const auto format = [&](RowEncoding fp8, int64_t width) {
    const RowEncoding plain = ctx.dtype() == DType::f32 ? RowEncoding::f32 : RowEncoding::bf16;
    return RowFormat{ctx.options().fp8_cache ? fp8 : plain, static_cast<int>(width),
                     static_cast<int>(config_.rope_dim)};
  };
  const RowFormat rows = format(RowEncoding::fp8_blocks, config_.head_dim);
  if (!window_) window_ = ops::make_row_pages(ctx, rows, sequences_ * config_.window);
  if (layer_.compresses()) grow_rows(ctx, rows, capacity, compressed_);
  if (layer_.has_indexer())
    grow_rows(ctx, format(RowEncoding::fp8_whole, config_.index_head_dim), capacity, index_keys_);
  capacity_ = capacity;
}

void AttentionCache::grow_rows(Context& ctx, const RowFormat& format, int64_t capacity, Compressed& part) const {
  const auto by_sequence = [&](const RowPages& rows) {
    return rows.pages.reshape({sequences_, rows.pages.size() / sequences_});
  };
  const RowPages larger = ops::make_row_pages(ctx, format, sequences_ * std::max<int64_t>(1, capacity / layer_.ratio));
  if (part.rows) {
    const Tensor kept = by_sequence(part.rows);
    ctx.copy(kept, by_sequence(larger).slice_cols(0, kept.cols()));
  } else {
    part.open = Tensor::empty({sequences_, layer_.has_indexer() ? 2 : 1, 3, format.width}, DType::f32, ctx.device());
    ctx.fill_zero(part.open);
  }
  ctx.synchronize();
  part.rows = larger;
}

int64_t AttentionCache::bytes() const {
  return window_.pages.bytes() + compressed_.rows.pages.bytes() + compressed_.open.bytes() +
         index_keys_.rows.pages.bytes() + index_keys_.open.bytes();
}

std::vector<Tensor> AttentionCache::running_state(int64_t sequence) const {
  if (!window_) return {};
  std::vector<Tensor> state{window_.pages.slice_rows(sequence * config_.window, (sequence + 1) * config_.window)};
  for (const Compressed* part : {&compressed_, &index_keys_}) {
    if (part->open) state.push_back(part->open.slice_rows(sequence, sequence + 1));
  }
  return state;
}

}  // namespace halfbyte::models::deepseek_v4
