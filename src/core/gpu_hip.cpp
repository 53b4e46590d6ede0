// What is particular to HIP; gpu_runtime.cpp has the rest.
#include "core/gpu_api.h"
#include "core/gpu_versions.h"

namespace halfbyte::gpu {

Backend backend() { return Backend::hip; }

std::string why_absent() { return "no AMD GPU is visible (ROCm needs the amdgpu driver, and access to /dev/kfd)"; }

Properties properties(int index) {
  hipDeviceProp_t card{};
  check(hipGetDeviceProperties(&card, index), "reading the GPU's properties");
  const std::string target = card.gcnArchName;  // such as "gfx942:sramecc+:xnack-"
  return {card.name, target.substr(0, target.find(':')), 0, card.multiProcessorCount,
          static_cast<int64_t>(card.totalGlobalMem)};
}

std::string why_unsupported(const Properties& card) {
  if (cat(",", HALFBYTE_HIP_ARCHITECTURES, ",").find(cat(",", card.architecture, ",")) != std::string::npos) return {};
  return cat(card.name, " is ", card.architecture, ", and this build has kernels for ", HALFBYTE_HIP_ARCHITECTURES,
             ": build it again with -DHALFBYTE_HIP_ARCHITECTURES=", card.architecture);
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
