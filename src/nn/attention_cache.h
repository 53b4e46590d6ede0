#pragma once

#include <optional>

#include "nn/cache.h"

namespace halfbyte::nn {

/// The keys and values of attention layers that all have the same heads, in the context's dtype. Each layer is a pool
/// of slots, of which each sequence has one range. Ranges move by copies; the pools move only when their size changes.
class AttentionCache final : public Cache {
 public:
  struct Sizes {
    int64_t layers;
    int64_t sequences;
    int64_t key_heads;
    int64_t head_dim;
  };

  /// It has no room until it is arranged.
  explicit AttentionCache(const Sizes& sizes);

  int64_t bytes() const override;
  int64_t bytes_for(const Context& ctx, std::span<const Extent> extents) const override;
  void arrange(Context& ctx, std::span<const Extent> extents, int64_t most_bytes) override;
  void copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) override;

  KvCache layer(int64_t index) const;

 private:
  struct Range {
    int64_t first = 0;
    int64_t room = 0;
  };

  int64_t slot_bytes(const Context& ctx) const;
  Tensor slots_of(const Tensor& pool, int64_t first, int64_t count) const;
  void copy_slots(Context& ctx, int64_t from, int64_t to, int64_t count) const;
  /// Every range must lie within `slots`.
  void resize(Context& ctx, std::span<const Extent> extents, int64_t slots);
  /// Where the sequence can have `room` slots while no other moves: where it is, or else clear of that.
  std::optional<int64_t> find_gap(int64_t sequence, int64_t room) const;
  void close_gaps(Context& ctx, std::span<const Extent> extents);

  Sizes sizes_;
  int64_t slots_ = 0;
  std::vector<Tensor> pools_;  ///< for each layer: a row for each key head, and then one for each value head
  std::vector<Range> ranges_;
  Tensor first_slots_;
};

}  // namespace halfbyte::nn
