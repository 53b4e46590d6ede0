#include "core/upload_queue.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <thread>
#include <utility>

#include "core/transfer.h"

namespace halfbyte {
namespace {

/// Batches that may be filled at once.
constexpr int64_t kOpenBatches = 3;
static_assert(kOpenBatches <= UploadQueue::kBuffers);

/// Few sizes, so that buffers seldom grow and the arena can reuse them.
int64_t room_for(int64_t bytes) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))); }

}  // namespace

/// One job for the threads, so that none waits for the end of a batch. Whoever ends one sends it, and opens another.
class UploadQueue::Pass {
 public:
  Pass(UploadQueue& queue, Context& ctx, const std::vector<Batch>& batches, const Use& use)
      : queue_(queue), ctx_(ctx), batches_(batches), use_(use), hosts_(batches.size()), unfinished_(batches.size()) {
    for (int64_t batch = 0; batch < count(); ++batch) {
      unfinished_[batch] = batches[batch].tasks;
      for (int64_t task = 0; task < batches[batch].tasks; ++task) tasks_.emplace_back(batch, task);
    }
    first_ = std::exchange(queue.batches_passed_, queue.batches_passed_ + count());
    while (opened_ < std::min(kOpenBatches, count())) open_next();
  }

  void run(const Fill& fill) {
    ctx_.threads().run(std::ssize(tasks_), [&](int64_t /*index*/, int /*worker*/) {
      // In order, so that a thread which waits holds up no earlier batch.
      const auto [batch, task] = tasks_[claimed_++];
      while (batch >= opened_ && !has_failed_) std::this_thread::yield();
      if (has_failed_) return;
      try {
        fill(batch, task, hosts_[batch]);
        if (--unfinished_[batch] == 0) send_finished();
      } catch (...) {
        has_failed_ = true;
        throw;
      }
    });
  }

 private:
  int64_t count() const { return std::ssize(batches_); }
  Buffer& buffer_of(int64_t batch) const { return queue_.buffers_.at((first_ + batch) % kBuffers); }

  void open_next() {
    Buffer& buffer = buffer_of(opened_);
    const int64_t bytes = batches_[opened_].bytes;
    if (buffer.copied) gpu::await(buffer.copied);
    if (buffer.host.size() < bytes) buffer.host = host_memory_for(ctx_.device(), room_for(bytes));
    if (buffer.device.size() < bytes) {
      buffer.device = ctx_.empty({room_for(bytes)}, DType::u8);
      buffer.used = gpu::record(ctx_.stream());
    }
    hosts_[opened_] = buffer.host.slice_rows(0, bytes);
    ++opened_;
  }

  void send_finished() {
    const std::lock_guard lock(sending_);
    gpu::select(ctx_.device().gpu_index);
    for (; sent_ < count() && unfinished_[sent_] == 0 && !has_failed_; ++sent_) {
      Buffer& buffer = buffer_of(sent_);
      const Tensor target = buffer.device.slice_rows(0, batches_[sent_].bytes);
      gpu::wait(queue_.copies_, buffer.used);
      copy(hosts_[sent_], target, queue_.copies_);
      buffer.copied = gpu::record(queue_.copies_);
      gpu::wait(ctx_.stream(), buffer.copied);
      use_(sent_, target);
      buffer.used = gpu::record(ctx_.stream());
      if (opened_ < count()) open_next();
    }
  }

  UploadQueue& queue_;
  Context& ctx_;
  const std::vector<Batch>& batches_;
  const Use& use_;
  int64_t first_ = 0;
  std::vector<Tensor> hosts_;
  std::vector<std::pair<int64_t, int64_t>> tasks_;
  std::vector<std::atomic<int64_t>> unfinished_;
  std::atomic<size_t> claimed_ = 0;
  std::atomic<int64_t> opened_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::mutex sending_;
  int64_t sent_ = 0;
};

void UploadQueue::pass(Context& ctx, const std::vector<Batch>& batches, const Fill& fill, const Use& use) {
  if (!ctx.device().is_gpu()) {
    for (int64_t batch = 0; batch < std::ssize(batches); ++batch) {
      const Tensor bytes = ctx.empty({room_for(batches[batch].bytes)}, DType::u8).slice_rows(0, batches[batch].bytes);
      ctx.threads().run(batches[batch].tasks, [&](int64_t task, int /*worker*/) { fill(batch, task, bytes); });
      use(batch, bytes);
    }
    return;
  }
  gpu::select(ctx.device().gpu_index);
  if (!copies_) copies_ = gpu::make_stream(ctx.device().gpu_index);
  Pass(*this, ctx, batches, use).run(fill);
}

void UploadQueue::release() {
  for (Buffer& buffer : buffers_) buffer.device = {};
}

}  // namespace halfbyte
