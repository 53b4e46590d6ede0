// Transfers between host and GPU, and pacing of the host.
#pragma once

#include <deque>
#include <vector>

#include "core/context.h"

namespace halfbyte {

/// `Context::copy`, with every thread of the context feeding a few page-locked buffers. A plain copy from a mapped
/// file runs at the speed of one core. `source` is free on return. Those threads call `after_piece`, if
/// there is one, with each run of its bytes that they are done with.
void upload(Context& ctx, const Tensor& source, const Tensor& target,
            void (*after_piece)(const void* data, int64_t bytes) = nullptr);

/// `source` in the arena; itself if it is absent or on the context's device already.
Tensor upload(Context& ctx, const Tensor& source);

/// Replaces each of `tensors` by the above.
void upload_all(Context& ctx, const std::vector<Tensor*>& tensors);

/// The way back, for a large contiguous result: every thread empties those buffers into `target`, on the host, whose
/// fresh pages cost more than the bus does. Waits for the end.
void download(Context& ctx, const Tensor& source, const Tensor& target);

/// Uninitialised u8 [bytes] on the host, which `device` can copy at full speed.
Tensor host_memory_for(Device device, int64_t bytes);

/// A result that is fetched later, without waiting for the work that was queued after it.
class Download {
 public:
  /// The work that writes `source` has been queued, and none will change it.
  Download(Context& ctx, Tensor source);

  /// Waits for that work, and gives a host copy.
  Tensor fetch() const;

 private:
  Tensor source_;
  gpu::Event written_;
};

/// Keeps the host a few blocks ahead of the GPU and no more. The GPU always has work queued, yet a run that is told
/// to stop has little of it left to finish.
class Pacer {
 public:
  explicit Pacer(Context& ctx);

  /// Marks the end of a block's work, and waits for the end of an earlier block's.
  void end_block();

 private:
  gpu::Stream work_;
  gpu::Stream idle_;
  std::deque<gpu::Event> ends_;
};

}  // namespace halfbyte
