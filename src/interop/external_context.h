#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "core/arena.h"
#include "core/borrowed_threads.h"
#include "core/context.h"
#include "kernels/borrowed_stream.h"
#include "selftest/self_check.h"

namespace halfbyte::interop {

/// A context on another framework's stream and in its memory, so that our kernels are ordered with the framework's own
/// and can be captured in its graphs. One thread uses it at a time.
class ExternalContext {
 public:
  /// `stream` is a `cudaStream_t`, and means nothing on the CPU. Tensors get their memory from `allocate`.
  /// `parallel` is the framework's OpenMP, or null. One context always has the same, so no two sets of workers meet.
  ExternalContext(const std::string& device, uintptr_t stream, int threads, BorrowedThreads::Parallel parallel,
                  Arena::Lender allocate)
      : parallel_(parallel),
        stream_(device == "cpu" ? gpu::Stream() : kernels::borrow_stream(stream)),
        ctx_(selftest::self_check({.device = parse_device(device), .threads = threads}, stream_), stream_) {
    ctx_.arena().borrow_from([this, allocate = std::move(allocate)](int64_t bytes) {
      const bool is_own = keeps_scratch_ && bytes <= kMostOwnBytes && !(stream_ && kernels::is_recording(stream_));
      return is_own ? own_->take(bytes) : allocate(bytes);
    });
  }

  Device device() const { return ctx_.device(); }

  /// A call that returns no tensor takes its small scratch from us, as asking the framework takes longer than a kernel.
  enum class Returns : bool { nothing, tensors };

  /// `work(context)`, as one call from the framework.
  template <class Work>
  auto run(const Work& work, Returns returns = Returns::tensors) {
    keeps_scratch_ = returns == Returns::nothing;
    const kernels::BorrowedCall call(ctx_);
    const BorrowedThreads threads(parallel_);
    return work(ctx_);
  }

 private:
  static constexpr int64_t kMostOwnBytes = int64_t{1} << 19;

  BorrowedThreads::Parallel parallel_;
  gpu::Stream stream_;
  Context ctx_;
  std::shared_ptr<Arena> own_ = std::make_shared<Arena>(ctx_.device());
  bool keeps_scratch_ = false;
};

}  // namespace halfbyte::interop
