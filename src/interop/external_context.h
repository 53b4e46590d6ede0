#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "core/arena.h"
#include "core/context.h"
#include "kernels/borrowed_stream.h"
#include "selftest/self_check.h"

namespace halfbyte::interop {

/// A context on another framework's stream and in its memory, so that our kernels are ordered with the framework's own
/// and can be captured in its graphs. One thread uses it at a time.
class ExternalContext {
 public:
  /// `stream` is a `cudaStream_t`, and means nothing on the CPU. Every tensor's memory comes from `allocate`.
  ExternalContext(const std::string& device, uintptr_t stream, int threads, Arena::Lender allocate)
      : stream_(device == "cpu" ? gpu::Stream() : kernels::borrow_stream(stream)),
        ctx_(selftest::self_check({.device = parse_device(device), .threads = threads}, stream_), stream_) {
    ctx_.arena().borrow_from(std::move(allocate));
  }

  /// `work(context)`, as one call from the framework.
  template <class Work>
  auto run(const Work& work) {
    const kernels::BorrowedCall call(ctx_);
    return work(ctx_);
  }

 private:
  gpu::Stream stream_;
  Context ctx_;
};

}  // namespace halfbyte::interop
