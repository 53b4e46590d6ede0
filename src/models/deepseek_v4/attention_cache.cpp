#include "models/deepseek_v4/attention_cache.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "ops/indexed_attention.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

RowFormat format_of(const Context& ctx, RowEncoding fp8, int64_t width, int64_t rope_dim) {
  const RowEncoding plain = ctx.dtype() == DType::f32 ? RowEncoding::f32 : RowEncoding::bf16;
  return {ctx.options().fp8_cache ? fp8 : plain, static_cast<int>(width), static_cast<int>(rope_dim)};
}

}  // namespace

AttentionCache::AttentionCache(Config config, LayerConfig layer, int64_t sequences)
    : config_(std::move(config)), layer_(layer), sequences_(sequences) {}

RowFormat AttentionCache::row_format(const Context& ctx) const {
  return format_of(ctx, RowEncoding::fp8_blocks, config_.head_dim, config_.rope_dim);
}

RowFormat AttentionCache::key_format(const Context& ctx) const {
  return format_of(ctx, RowEncoding::fp8_whole, config_.index_head_dim, config_.rope_dim);
}

Shape AttentionCache::open_shape(const RowFormat& format) const {
  return {sequences_, layer_.has_indexer() ? 2 : 1, 3, format.width};
}

int64_t AttentionCache::rows_for(int64_t capacity) const {
  return sequences_ * std::max<int64_t>(1, capacity / layer_.ratio);
}

void AttentionCache::resize(Context& ctx, int64_t capacity) {
  if (capacity == capacity_) return;
  if (!window_) window_ = ops::make_row_pages(ctx, row_format(ctx), sequences_ * config_.window);
  const Compressed rows = layer_.compresses() ? resized(ctx, row_format(ctx), capacity, compressed_) : Compressed{};
  if (layer_.has_indexer()) index_keys_ = resized(ctx, key_format(ctx), capacity, index_keys_);
  compressed_ = rows;
  capacity_ = capacity;
}

AttentionCache::Compressed AttentionCache::resized(Context& ctx, const RowFormat& format, int64_t capacity,
                                                   const Compressed& part) const {
  const auto by_sequence = [&](const RowPages& rows) {
    return rows.pages.reshape({sequences_, rows.pages.size() / sequences_});
  };
  Compressed fresh{ops::make_row_pages(ctx, format, rows_for(capacity)), part.open};
  if (part.rows) {
    const Tensor from = by_sequence(part.rows), to = by_sequence(fresh.rows);
    const int64_t kept = std::min(from.cols(), to.cols());
    ctx.copy(from.slice_cols(0, kept), to.slice_cols(0, kept));
  } else {
    fresh.open = Tensor::empty(open_shape(format), DType::f32, ctx.device());
    ctx.fill_zero(fresh.open);
  }
  ctx.synchronize();
  return fresh;
}

int64_t AttentionCache::bytes_for(const Context& ctx, int64_t capacity) const {
  const auto of = [&](const RowFormat& format) {
    return rows_for(capacity) * format.row_bytes() + element_count(open_shape(format)) * element_bytes(DType::f32);
  };
  return sequences_ * config_.window * row_format(ctx).row_bytes() + (layer_.compresses() ? of(row_format(ctx)) : 0) +
         (layer_.has_indexer() ? of(key_format(ctx)) : 0);
}

void AttentionCache::copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) const {
  for (const Compressed* part : {&compressed_, &index_keys_}) {
    if (!part->rows) continue;
    const auto rows_of = [&](int64_t sequence) {
      const int64_t first = part->rows.rows() / sequences_ * sequence;
      return part->rows.pages.slice_rows(first, first + length / layer_.ratio);
    };
    ctx.copy(rows_of(source), rows_of(target));
  }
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
