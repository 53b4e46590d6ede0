// What is particular to CUDA; gpu_runtime.cpp has the rest.
#include "core/gpu.h"
#include "core/gpu_api.h"

namespace halfbyte::gpu {

Platform platform() { return Platform::cuda; }

std::string why_absent() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  forget_error();
  if (status != cudaErrorInsufficientDriver) return "no NVIDIA GPU is visible";
  return cat("no NVIDIA driver for CUDA ", CUDART_VERSION / 1000, " is installed");
}

Properties properties(int index) {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, index), "reading the GPU's properties");
  const int capability = gpu.major * 10 + gpu.minor;
  return {gpu.name,
          cat("sm_", capability),
          capability,
          gpu.multiProcessorCount,
          static_cast<int64_t>(gpu.totalGlobalMem),
          gpu.integrated != 0};
}

std::string why_unsupported(const Properties& gpu) {
  if (gpu.capability >= HALFBYTE_OLDEST_GPU) return "";
  const std::string found = cat(gpu.name, " is ", gpu.architecture);
  if (gpu.capability < 80) return cat(found, ", and sm_80 is the oldest supported");
  return cat(found, ", and this build of halfbyte is for sm_", HALFBYTE_OLDEST_GPU,
             " or later; build it again on this machine, or for every GPU with HALFBYTE_CUDA=ON");
}

Versions versions() {
  const auto dotted = [](int version) { return cat(version / 1000, ".", version % 1000 / 10); };
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  return {dotted(CUDART_VERSION), dotted(driver)};
}

std::shared_ptr<void> allocate_locked(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocating page-locked host memory");
  return {memory, cudaFreeHost};
}

Graph capture(const Stream& stream, const std::function<void()>& work) {
  // Relaxed, so that the step's arena may grow while it is recorded.
  check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeRelaxed), "starting a graph");
  cudaGraph_t recorded = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(native(stream), &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    forget_error();
    throw;
  }
  check(cudaStreamEndCapture(native(stream), &recorded), "recording a graph");
  const std::shared_ptr<void> owner(recorded, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recorded), "building a graph");
  return {executable, cudaGraphExecDestroy};
}

void launch(const Graph& graph, const Stream& stream) {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), native(stream)), "launching a graph");
}

}  // namespace halfbyte::gpu
