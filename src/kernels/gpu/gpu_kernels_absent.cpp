#include "core/error.h"
#include "kernels/borrowed_stream.h"
#include "kernels/gpu/gpu_kernels.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier /*tier*/) { fail(gpu::why_absent()); }

gpu::Stream borrow_stream(uintptr_t /*handle*/) { fail(gpu::why_absent()); }

BorrowedCall::BorrowedCall(Context& /*ctx*/) {}

BorrowedCall::~BorrowedCall() = default;

}  // namespace halfbyte::kernels
