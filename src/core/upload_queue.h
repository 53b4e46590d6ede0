#pragma once

#include <array>
#include <functional>
#include <vector>

#include "core/context.h"

namespace halfbyte {

/// Batches of bytes on their way to a context's device. On a GPU they pass through page-locked buffers and a stream of
/// their own, so that the threads fill some while the bus copies others and kernels read those before.
class UploadQueue {
 public:
  /// Measured on an H100 with 16 cores. Sending a batch takes a thread about 50 us.
  static constexpr int64_t kBatchBytes = int64_t{16} << 20;
  static constexpr int64_t kBuffers = 8;

  static UploadQueue& of(Context& ctx) { return ctx.backend_state<UploadQueue>(); }

  struct Batch {
    int64_t bytes;
    int64_t tasks;  ///< that fill it; at least 1
  };
  /// Writes a task's share of a batch, which is u8 [bytes] on the host. Many threads call it at once.
  using Fill = std::function<void(int64_t batch, int64_t task, const Tensor& bytes)>;
  /// Queues all work that reads a batch on the device. Batches come in order, on any of the context's threads.
  using Use = std::function<void(int64_t batch, const Tensor& bytes)>;

  void pass(Context& ctx, const std::vector<Batch>& batches, const Fill& fill, const Use& use);
  /// Returns the buffers on the device to the arena.
  void release();

 private:
  struct Buffer {
    Tensor host;
    Tensor device;
    gpu::Event copied;
    gpu::Event used;
  };
  class Pass;

  std::array<Buffer, kBuffers> buffers_;
  int64_t batches_passed_ = 0;
  gpu::Stream copies_;
};

}  // namespace halfbyte
