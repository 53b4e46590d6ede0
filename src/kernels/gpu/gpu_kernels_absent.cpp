#include "core/error.h"
#include "kernels/borrowed_stream.h"
#include "kernels/gpu/gpu_kernels.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier /*tier*/) { fail(gpu::why_absent()); }

std::vector<Library> gpu_libraries() { return {}; }

gpu::Stream borrow_stream(uintptr_t /*handle*/) { fail(gpu::why_absent()); }

bool is_recording(const gpu::Stream& /*stream*/) { return false; }

BorrowedCall::BorrowedCall(Context& /*ctx*/) {}

BorrowedCall::~BorrowedCall() = default;

}  // namespace halfbyte::kernels
