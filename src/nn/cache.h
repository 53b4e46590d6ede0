#pragma once

#include <cstdint>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"
#include "nn/probe.h"

namespace halfbyte::nn {

/// Capacities are multiples of this many tokens.
constexpr int64_t kCacheGranule = 256;

/// What a model remembers of several sequences between steps. Rows find their place in it through `TokenPositions`, so
/// it keeps no lengths. The rows of a step are one run of one sequence, or one row each of different sequences. A row
/// at position 0 starts its sequence afresh.
class Cache {
 public:
  virtual ~Cache() = default;

  /// Positions that each sequence has room for.
  virtual int64_t capacity() const = 0;
  /// Makes room for `capacity` positions and keeps the contents. A step recorded before is no longer valid.
  virtual void grow(Context& ctx, int64_t capacity) = 0;
  virtual int64_t bytes() const = 0;

  /// True if writing any position again forgets what stood there and after. If not, a sequence can only go on from
  /// its end, from position 0, or from where a copy of its `running_state` was taken and has been put back.
  virtual bool can_rewind() const { return true; }
  /// Views of all that later positions overwrite, or none if the cache offers no way back.
  virtual std::vector<Tensor> running_state(int64_t /*sequence*/) const { return {}; }
};

/// The keys and values of attention layers that all have the same heads, in the context's dtype.
class AttentionCache final : public Cache {
 public:
  struct Sizes {
    int64_t layers;
    int64_t sequences;
    int64_t key_heads;
    int64_t head_dim;
  };

  /// It has no room until it grows.
  explicit AttentionCache(const Sizes& sizes) : sizes_(sizes) {}

  int64_t capacity() const override { return capacity_; }
  void grow(Context& ctx, int64_t capacity) override;
  int64_t bytes() const override { return storage_.bytes(); }

  const KvCache& layer(int64_t index) const { return layers_.at(static_cast<size_t>(index)); }

 private:
  Sizes sizes_;
  int64_t capacity_ = 0;
  Tensor storage_;  ///< one row for each head of each sequence, keys and values, of each layer
  std::vector<KvCache> layers_;
};

}  // namespace halfbyte::nn
