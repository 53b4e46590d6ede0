// Running on a stream that another library, such as PyTorch, also queues work on.
#pragma once

#include "core/context.h"

namespace halfbyte::kernels {

/// A context's handle for the other library's `cudaStream_t`, which it does not own. 0 is the default stream.
gpu::Stream borrow_stream(uintptr_t handle);

/// True while the other library records a graph on `stream`.
bool is_recording(const gpu::Stream& stream);

/// Spans one call on a borrowed stream.
///
/// The call's first kernel does not start early, since kernels read their weights and gains before they wait, and the
/// other library may just have written those. And while that library records a graph, the context may still make what
/// it keeps for life, such as a library handle.
class BorrowedCall {
 public:
  explicit BorrowedCall(Context& ctx);
  BorrowedCall(const BorrowedCall&) = delete;
  BorrowedCall& operator=(const BorrowedCall&) = delete;
  ~BorrowedCall();

 private:
  int capture_mode_ = -1;  ///< the thread's own, to be put back
};

}  // namespace halfbyte::kernels
