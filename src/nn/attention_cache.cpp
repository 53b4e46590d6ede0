#include "nn/attention_cache.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace halfbyte::nn {
namespace {

/// Of the scratch through which a range moves onto part of itself.
constexpr int64_t kStagedSlots = 4096;

int64_t total_room(std::span<const Extent> extents) {
  int64_t total = 0;
  for (const Extent& extent : extents) total += extent.room;
  return total;
}

}  // namespace

AttentionCache::AttentionCache(const Sizes& sizes) : sizes_(sizes), pools_(sizes.layers), ranges_(sizes.sequences) {}

int64_t AttentionCache::bytes() const {
  int64_t total = 0;
  for (const Tensor& pool : pools_) total += pool.bytes();
  return total;
}

int64_t AttentionCache::slot_bytes(const Context& ctx) const {
  return 2 * sizes_.layers * sizes_.key_heads * sizes_.head_dim * element_bytes(ctx.dtype());
}

int64_t AttentionCache::bytes_for(const Context& ctx, std::span<const Extent> extents) const {
  return total_room(extents) * slot_bytes(ctx);
}

KvCache AttentionCache::layer(int64_t index) const {
  const Tensor& pool = pools_.at(index);
  const int64_t heads = sizes_.key_heads;
  const Tensor both = pool.reshape({2 * heads, pool.cols() / sizes_.head_dim, sizes_.head_dim});
  return {both.slice_rows(0, heads), both.slice_rows(heads, 2 * heads), first_slots_};
}

Tensor AttentionCache::slots_of(const Tensor& pool, int64_t first, int64_t count) const {
  return pool.slice_cols(first * sizes_.head_dim, (first + count) * sizes_.head_dim);
}

void AttentionCache::copy_slots(Context& ctx, int64_t from, int64_t to, int64_t count) const {
  if (from == to || count == 0) return;
  for (const Tensor& pool : pools_) ctx.copy(slots_of(pool, from, count), slots_of(pool, to, count));
}

void AttentionCache::copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) {
  HB_ASSERT(length <= std::min(ranges_.at(source).room, ranges_.at(target).room));
  copy_slots(ctx, ranges_[source].first, ranges_[target].first, length);
}

void AttentionCache::arrange(Context& ctx, std::span<const Extent> extents, int64_t most_bytes) {
  HB_ASSERT(extents.size() == ranges_.size());
  const int64_t sequences = sizes_.sequences, needed = total_room(extents);
  if (sequences > 1 && !first_slots_) first_slots_ = Tensor::empty({sequences}, DType::i32, ctx.device());
  const int64_t allowed = sequences > 1 ? most_bytes / std::max<int64_t>(slot_bytes(ctx), 1) : 0;
  const int64_t ample = std::clamp(allowed, needed, 2 * needed);
  if (needed > slots_) resize(ctx, extents, ample);
  for (int64_t sequence = 0; sequence < sequences; ++sequence)
    ranges_[sequence].room = std::min(ranges_[sequence].room, extents[sequence].room);
  const bool shrinks = is_oversized(slots_, needed);
  if (shrinks) close_gaps(ctx, extents);
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const auto [length, room] = extents[sequence];
    if (room == ranges_[sequence].room) continue;
    if (const std::optional<int64_t> first = find_gap(sequence, room)) {
      copy_slots(ctx, ranges_[sequence].first, *first, length);
      ranges_[sequence] = {*first, room};
    } else {
      close_gaps(ctx, extents);
    }
  }
  if (first_slots_) {
    std::vector<int32_t> firsts(ranges_.size());
    std::ranges::transform(ranges_, firsts.begin(), &Range::first);
    ctx.copy(Tensor::from(firsts), first_slots_);
  }
  if (shrinks) resize(ctx, extents, ample);
}

// A layer at a time, so that only one is held twice. After a failure some are larger than `slots_`, which is harmless.
void AttentionCache::resize(Context& ctx, std::span<const Extent> extents, int64_t slots) {
  require(slots <= INT32_MAX, "a cache holds at most ", INT32_MAX, " tokens, not ", slots);
  slots_ = std::min(slots_, slots);
  for (Tensor& pool : pools_) {
    if (pool.cols() == slots * sizes_.head_dim) continue;
    const Tensor resized = Tensor::empty({2 * sizes_.key_heads, slots * sizes_.head_dim}, ctx.dtype(), ctx.device());
    for (int64_t sequence = 0; sequence < sizes_.sequences; ++sequence) {
      const int64_t first = ranges_[sequence].first, length = extents[sequence].length;
      if (length > 0) ctx.copy(slots_of(pool, first, length), slots_of(resized, first, length));
    }
    ctx.synchronize();
    pool = resized;
  }
  slots_ = slots;
}

std::optional<int64_t> AttentionCache::find_gap(int64_t sequence, int64_t room) const {
  const auto is_free = [&](int64_t first, const Range* ignored) {
    return first + room <= slots_ && std::ranges::all_of(ranges_, [&](const Range& other) {
             return &other == ignored || other.room == 0 || other.first >= first + room ||
                    other.first + other.room <= first;
           });
  };
  const Range& own = ranges_[sequence];
  if (own.room > 0 && is_free(own.first, &own)) return own.first;
  if (is_free(0, nullptr)) return 0;
  std::optional<int64_t> lowest;
  for (const Range& other : ranges_) {
    const int64_t end = other.first + other.room;
    if (other.room > 0 && end < lowest.value_or(slots_) && is_free(end, nullptr)) lowest = end;
  }
  return lowest;
}

// The ranges keep their order. So those that move down may go from the first on, and the others from the last.
void AttentionCache::close_gaps(Context& ctx, std::span<const Extent> extents) {
  const Tensor staging =
      ctx.empty({2 * sizes_.key_heads, std::min(kStagedSlots, slots_) * sizes_.head_dim}, ctx.dtype());
  std::vector<int64_t> order(ranges_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int64_t each) { return ranges_[each].room > 0 ? ranges_[each].first : slots_; });
  std::vector<Range> packed(ranges_.size());
  for (int64_t end = 0; const int64_t sequence : order) {
    packed[sequence] = {end, extents[sequence].room};
    end += extents[sequence].room;
  }
  const auto move = [&](int64_t sequence) {
    const int64_t from = ranges_[sequence].first, to = packed[sequence].first, length = extents[sequence].length;
    if (std::abs(to - from) >= length) return copy_slots(ctx, from, to, length);
    for (int64_t done = 0; done < length; done += kStagedSlots) {
      const int64_t count = std::min(kStagedSlots, length - done);
      const int64_t offset = to < from ? done : length - done - count;
      for (const Tensor& pool : pools_) {
        ctx.copy(slots_of(pool, from + offset, count), slots_of(staging, 0, count));
        ctx.copy(slots_of(staging, 0, count), slots_of(pool, to + offset, count));
      }
    }
  };
  for (const int64_t sequence : order) {
    if (packed[sequence].first < ranges_[sequence].first) move(sequence);
  }
  for (auto sequence = order.rbegin(); sequence != order.rend(); ++sequence) {
    if (packed[*sequence].first > ranges_[*sequence].first) move(*sequence);
  }
  ranges_ = packed;
}

}  // namespace halfbyte::nn
