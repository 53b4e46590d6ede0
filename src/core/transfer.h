// Transfers between host and GPU, and pacing of the host.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "core/context.h"

namespace halfbyte {

struct Upload {
  /// Puts `bytes` bytes of the source, from `offset` on, in `room`. Many threads call it at once.
  using Read = std::function<void(int64_t offset, int64_t bytes, std::byte* room)>;

  Tensor source;
  Tensor target;
  Read read{};  ///< empty for a plain copy
};

/// `Context::copy` for each, in no fixed order. From the host to a GPU, contiguous ones pass through page-locked
/// buffers on many threads, as one core cannot fill the bus. The sources are free on return.
void upload_together(Context& ctx, const std::vector<Upload>& uploads);

inline void upload(Context& ctx, const Tensor& source, const Tensor& target) {
  upload_together(ctx, {{source, target}});
}

/// `source` in the arena; itself if it is absent or on the context's device already.
Tensor upload(Context& ctx, const Tensor& source);

/// Replaces each of `tensors` by the above.
void upload_all(Context& ctx, std::vector<Tensor*> tensors);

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
  bool is_gpu_;
  std::deque<gpu::Event> ends_;
};

}  // namespace halfbyte
