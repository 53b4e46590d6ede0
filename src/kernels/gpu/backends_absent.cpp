#include "core/error.h"
#include "kernels/backend.h"

namespace halfbyte::kernels {

const Backend& gpu_backend(Tier /*tier*/) { fail(gpu::why_absent()); }

std::vector<Library> gpu_libraries() { return {}; }

}  // namespace halfbyte::kernels
