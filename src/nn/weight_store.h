#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "core/context.h"

namespace halfbyte::nn {

/// The weights of one block of a model, in whatever struct the model likes.
class Weights {
 public:
  virtual ~Weights() = default;
  /// Always the same tensors in the same order. The store points them at wherever their bytes are.
  virtual std::vector<Tensor*> tensors() = 0;
};

/// What an allocation of `bytes` takes of `device`.
int64_t allocated_bytes(Device device, int64_t bytes);

/// Moves `tensors` into one allocation on the context's device, in order with its other work. Returns the size.
int64_t move_together(Context& ctx, const std::vector<Tensor*>& tensors);

/// Lends a model its blocks. The first ones stay on the context's device. The others pass through two slots there,
/// one of which is filled, on a stream of its own, while the other is in use. No block is read until it is needed.
class WeightStore {
 public:
  /// Reads a block into host memory or the arena.
  using Loader = std::function<std::unique_ptr<Weights>(int64_t index)>;

  /// Where a streamed block waits. A copy in host memory saves nothing when the device is the CPU itself.
  enum class Source : uint8_t { host_copy, loader };
  static Source usual_source(Device device) { return device.is_gpu() ? Source::host_copy : Source::loader; }

  /// Tensors in one allocation start at multiples of this.
  static constexpr int64_t kAlignment = 256;

  /// `block_bytes` bounds the size of each block, with every tensor rounded up to `kAlignment`.
  WeightStore(Context& ctx, const std::vector<int64_t>& block_bytes, Loader loader, Source source);

  int64_t size() const { return std::ssize(entries_); }
  /// The device memory that `place(resident)` needs, slots included.
  int64_t bytes_needed(int64_t resident) const;
  /// The size of the blocks that it streams.
  int64_t streamed_bytes(int64_t resident) const;
  /// The device memory held now.
  int64_t bytes_held() const;

  /// Keeps the first `resident` blocks on the device and streams the rest. Memory is freed before any is taken.
  /// `after_block` is called with the number of blocks done, and may throw.
  void place(int64_t resident, const std::function<void(int64_t)>& after_block = {});

  /// Forgets every block, as if none had been read.
  void unload();

  /// Block `index`, for work queued on the context's stream before the next call. Block `next`, if there is one,
  /// starts to arrive meanwhile. A block that was never placed becomes resident.
  Weights& borrow(int64_t index, int64_t next = -1);

 private:
  enum class State : uint8_t { unread, resident, streamed };
  struct Entry {
    int64_t bytes = 0;
    State state = State::unread;
    std::unique_ptr<Weights> weights{};
    Tensor host_copy{};
  };
  struct Slot {
    Tensor memory;
    int64_t block = -1;
    gpu::Event filled;
  };

  int64_t slot_bytes(int64_t resident) const;
  bool is_streamed(int64_t index) const;
  void lock_host_memory(int64_t resident);
  void release_slots();
  void make_resident(int64_t index);
  void make_streamed(int64_t index);
  /// The slot that holds block `index` or soon will. The slot of block `spared` is not touched.
  Slot& fetch(int64_t index, int64_t spared);

  Context& ctx_;
  Loader loader_;
  Source source_;
  std::vector<Entry> entries_;
  std::array<Slot, 2> slots_;
  gpu::Stream copy_stream_;
};

}  // namespace halfbyte::nn
