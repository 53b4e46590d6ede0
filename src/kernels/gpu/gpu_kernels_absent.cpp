#include "core/error.h"
#include "kernels/gpu/gpu_kernels.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier /*tier*/) { fail(gpu::why_absent()); }

std::vector<Library> gpu_libraries() { return {}; }

}  // namespace halfbyte::kernels
