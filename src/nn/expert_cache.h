#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <unordered_map>
#include <vector>

#include "core/context.h"
#include "formats/quant_matrix.h"

namespace halfbyte::nn {

/// Memory for one matrix, which it does not own.
struct ExpertSlot {
  /// The size of a slot that holds a matrix of `bytes`.
  static int64_t bytes_for(int64_t bytes);
  /// A row of `slots`, which is u8.
  static ExpertSlot in(const Tensor& slots, int64_t row) {
    return {slots.row<std::byte>(row), slots.cols(), slots.device()};
  }

  std::byte* start;
  int64_t bytes;
  Device device;
  int64_t used_bytes = 0;

  /// Room for the matrix's next tensor.
  Tensor take(Shape shape, DType dtype);
  /// `matrix`, from any device, copied here in order with the context's other work.
  QuantMatrix hold(Context& ctx, QuantMatrix matrix);
};

/// Matrix `index` of a layer is wanted in `slot`.
struct ExpertRequest {
  int64_t index;
  ExpertSlot slot;
};

/// Slots on the context's device for the experts' matrices that were used last, shared by all of a model's layers.
class ExpertCache {
 public:
  /// A prompt sweeps through all layers, and would push out each matrix just before its next use. So a sweep takes the
  /// free slots, and then reuses the same few.
  enum class Use : bool { step, sweep };
  /// Fills the slots in order with the context's other work, and gives their matrices.
  using Read = std::function<std::vector<QuantMatrix>(const std::vector<ExpertRequest>&)>;

  ExpertCache(const Context& ctx, int64_t slots, int64_t slot_bytes);

  /// For a layer that runs only a few times. That does not pay for fresh memory on the host, but a GPU's costs nothing.
  static int64_t slots_for_few_runs(const Context& ctx, int64_t matrices, int64_t slot_bytes);

  int64_t slots() const { return memory_.rows(); }
  int64_t bytes() const { return memory_.bytes(); }

  /// The first of `count` keys that no one else has.
  int64_t take_keys(int64_t count) { return (keys_taken_ += count) - count; }
  bool holds(int64_t key) const { return places_.contains(key); }
  /// Holds the matrices `first_key + index` until the next fetch at least. `indices` are distinct, and at most
  /// `slots()`. One call of `read` gives all that are missing, in place of those used longest ago.
  void fetch(int64_t first_key, const std::vector<int64_t>& indices, Use use, const Read& read);
  const QuantMatrix& at(int64_t key) const { return places_.at(key)->matrix; }

 private:
  struct Entry {
    int64_t row;
    int64_t key = -1;
    int64_t last_fetch = 0;
    QuantMatrix matrix{};
  };

  Tensor memory_;
  std::list<Entry> by_last_use_;  ///< the latest last
  std::unordered_map<int64_t, std::list<Entry>::iterator> places_;
  int64_t keys_taken_ = 0;
  int64_t fetches_ = 0;
};

}  // namespace halfbyte::nn
