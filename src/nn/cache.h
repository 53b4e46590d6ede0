#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"
#include "nn/probe.h"

namespace halfbyte::nn {

/// A sequence's room is a multiple of this many tokens.
constexpr int64_t kCacheGranule = 256;

/// Whether a cache with room for `held` tokens gives memory back. That costs a copy and every recorded step.
constexpr bool is_oversized(int64_t held, int64_t needed) {
  return needed > 0 && held > 4 * std::max(needed, 2 * kCacheGranule);
}

/// The positions that one sequence holds, and those that it has room for.
struct Extent {
  int64_t length = 0;
  int64_t room = 0;
};

/// What a model remembers of several sequences between steps. Rows find their place in it through `TokenPositions`, so
/// it keeps no lengths. The rows of a step are one run of one sequence, or one row each of different sequences. A row
/// at position 0 starts its sequence afresh.
class Cache {
 public:
  virtual ~Cache() = default;

  /// A step that was recorded is valid until this changes.
  virtual int64_t bytes() const = 0;
  /// The fewest that give every sequence its room.
  virtual int64_t bytes_for(const Context& ctx, std::span<const Extent> extents) const = 0;
  /// Gives every sequence its room and keeps what it holds, also if that fails. To grow less often, it may take more
  /// than it needs, up to `most_bytes`. It shrinks once it `is_oversized`.
  virtual void arrange(Context& ctx, std::span<const Extent> extents, int64_t most_bytes) = 0;
  /// Makes room in a new cache of one sequence.
  void reserve(Context& ctx, int64_t positions);
  /// Copies what the first `length` positions of one sequence have left, but for the `running_state`.
  virtual void copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) = 0;

  /// True if writing any position again forgets what stood there and after. If not, a sequence can only go on from
  /// its end, from position 0, or from where a copy of its `running_state` was taken and has been put back.
  virtual bool can_rewind() const { return true; }
  /// Views of all that later positions overwrite.
  virtual std::vector<Tensor> running_state(int64_t /*sequence*/) const { return {}; }

  /// Tentative rows are a short run, of which only the first few may turn out to be right.
  virtual bool takes_tentative_rows() const { return can_rewind(); }
  /// Takes the scratch for so many, which `bytes` leaves out. True if steps that were recorded are no longer valid.
  virtual bool reserve_tentative_rows(Context& /*ctx*/, int64_t /*rows*/) { return false; }
  /// Lets the sequence go on after the first `rows` of those that ran last.
  virtual void keep_tentative_rows(Context& /*ctx*/, int64_t /*sequence*/, int64_t /*rows*/) {}
};

}  // namespace halfbyte::nn
