// What is particular to HIP; gpu_runtime.cpp has the rest.
#include "core/gpu.h"
#include "core/gpu_api.h"

namespace halfbyte::gpu {

Platform platform() { return Platform::hip; }

std::string why_absent() { return "no AMD GPU is visible (ROCm needs the amdgpu driver, and access to /dev/kfd)"; }

Properties properties(int index) {
  hipDeviceProp_t gpu{};
  check(hipGetDeviceProperties(&gpu, index), "reading the GPU's properties");
  const std::string target = gpu.gcnArchName;  // such as "gfx942:sramecc+:xnack-"
  return {gpu.name, target.substr(0, target.find(':')), 0, gpu.multiProcessorCount,
          static_cast<int64_t>(gpu.totalGlobalMem)};
}

std::string why_unsupported(const Properties& gpu) {
  if (cat(",", HALFBYTE_HIP_ARCHITECTURES, ",").find(cat(",", gpu.architecture, ",")) != std::string::npos) return {};
  return cat(gpu.name, " is ", gpu.architecture, ", and this build has kernels for ", HALFBYTE_HIP_ARCHITECTURES,
             ": build it again with -DHALFBYTE_HIP_ARCHITECTURES=", gpu.architecture);
}

Versions versions() {
  const auto dotted = [](int version) { return cat(version / 10'000'000, ".", version / 100'000 % 100); };
  int installed = 0;
  check(hipRuntimeGetVersion(&installed), "asking for the runtime's version");
  return {dotted(HIP_VERSION), dotted(installed)};
}

std::shared_ptr<void> allocate_locked(size_t bytes) {
  void* memory = nullptr;
  check(hipHostMalloc(&memory, bytes, hipHostMallocPortable), "allocating page-locked host memory");
  return {memory, hipHostFree};
}

// No HIP graph is made: what a recording may hold, hipBLAS's calls above all, differs between releases of ROCm.
Graph capture(const Stream& /*stream*/, const std::function<void()>& work) {
  return std::make_shared<std::function<void()>>(work);
}

void launch(const Graph& graph, const Stream& /*stream*/) { (*static_cast<std::function<void()>*>(graph.get()))(); }

}  // namespace halfbyte::gpu
