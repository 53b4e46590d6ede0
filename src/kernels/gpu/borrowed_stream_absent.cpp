// Only CUDA's streams are borrowed.
#include "core/error.h"
#include "kernels/borrowed_stream.h"

namespace halfbyte::kernels {

gpu::Stream borrow_stream(uintptr_t /*handle*/) {
  fail("this build of halfbyte cannot run on another library's stream");
}

bool is_recording(const gpu::Stream& /*stream*/) { return false; }

BorrowedCall::BorrowedCall(Context& /*ctx*/) {}

BorrowedCall::~BorrowedCall() = default;

}  // namespace halfbyte::kernels
