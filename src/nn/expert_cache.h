#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <unordered_map>

#include "core/context.h"
#include "formats/quant_matrix.h"

namespace halfbyte::nn {

/// Slots on the context's device for the experts' matrices that were used last, shared by all of a model's layers.
class ExpertCache {
 public:
  /// The size of a slot that holds a matrix of `bytes`.
  static int64_t slot_bytes_for(int64_t bytes);

  ExpertCache(const Context& ctx, int64_t slots, int64_t slot_bytes);

  int64_t slots() const { return memory_.rows(); }
  int64_t bytes() const { return memory_.bytes(); }

  /// The first of `count` keys that no one else has.
  int64_t take_keys(int64_t count) { return (keys_taken_ += count) - count; }
  bool holds(int64_t key) const { return places_.contains(key); }
  /// The matrix of `key`. If it is not held, `read` gives it on any device, and it replaces the one used longest ago in
  /// order with the context's other work. So it lasts until `slots()` others have been fetched.
  QuantMatrix fetch(Context& ctx, int64_t key, const std::function<QuantMatrix()>& read);

 private:
  struct Slot {
    int64_t index;
    int64_t key = -1;
    QuantMatrix matrix{};
  };

  Tensor memory_;
  std::list<Slot> by_last_use_;  ///< the latest last
  std::unordered_map<int64_t, std::list<Slot>::iterator> places_;
  int64_t keys_taken_ = 0;
};

}  // namespace halfbyte::nn
