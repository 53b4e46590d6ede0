#include "core/error.h"
#include "kernels/gpu/gpu_kernels.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(KernelSet /*set*/, const gpu::Properties& /*card*/) { fail(gpu::why_absent()); }

}  // namespace halfbyte::kernels
