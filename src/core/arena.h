#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/device.h"

namespace halfbyte {

/// Memory for the tensors inside a step. It grows to the most that a step has needed and then reuses that, so later
/// steps allocate nothing. Reuse is safe on a GPU because all its users queue work on one stream.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  explicit Arena(Device device) : device_(device) {}

  using Lender = std::function<std::shared_ptr<void>(int64_t bytes)>;
  /// From now on `take` asks `lender`: the allocator of a framework that knows its own streams and graphs.
  void borrow_from(Lender lender) { lender_ = std::move(lender); }

  /// The piece returns to the arena with its last owner, and keeps the arena alive until then.
  std::shared_ptr<void> take(int64_t bytes);
  /// Makes one free run of at least `bytes`. A job that knows its peak avoids fragments this way.
  void reserve(int64_t bytes);
  /// Returns every wholly unused chunk to the device.
  void trim();

  int64_t reserved_bytes() const { return reserved_bytes_; }
  int64_t peak_used_bytes() const { return peak_used_bytes_; }

 private:
  struct Chunk {
    std::shared_ptr<void> memory;
    int64_t bytes = 0;
    std::map<int64_t, int64_t> free_runs;  ///< offset to length
  };
  struct Run {
    Chunk* chunk = nullptr;
    int64_t offset = 0;
  };

  Run find_or_grow(int64_t bytes);
  void give_back(Run run, int64_t bytes);

  Device device_;
  Lender lender_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
  int64_t reserved_bytes_ = 0;
  int64_t used_bytes_ = 0;
  int64_t peak_used_bytes_ = 0;
};

}  // namespace halfbyte
