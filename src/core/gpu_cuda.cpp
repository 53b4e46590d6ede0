#include "core/cuda_check.h"
#include "core/device.h"
#include "core/gpu.h"
#include "core/gpu_versions.h"

namespace halfbyte::gpu {

int count() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices;
  cudaGetLastError();
  return 0;
}

std::string why_absent() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  cudaGetLastError();
  if (status != cudaErrorInsufficientDriver) return "no NVIDIA GPU is visible";
  return cat("no NVIDIA driver for CUDA ", CUDART_VERSION / 1000, " is installed");
}

Properties properties(int index) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, index), "reading the GPU's properties");
  return {card.name, card.major * 10 + card.minor, card.multiProcessorCount, static_cast<int64_t>(card.totalGlobalMem)};
}

void select(int index) { check(cudaSetDevice(index), "selecting the GPU"); }

std::shared_ptr<void> allocate(int index, int64_t bytes) {
  select(index);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, static_cast<size_t>(bytes));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("out of GPU memory on cuda:", index, ": ", format_bytes(bytes), " more is needed and ",
         format_bytes(free_bytes(index)), " is free. Close other programs, ask for a smaller job, or use --device cpu");
  }
  check(status, "allocating memory");
  return {memory, cudaFree};
}

Versions versions() {
  const auto dotted = [](int version) { return cat(version / 1000, ".", version % 1000 / 10); };
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  return {dotted(CUDART_VERSION), dotted(driver)};
}

std::shared_ptr<void> allocate_pinned(int64_t bytes) {
  // Our own large buffers lie in huge pages, which are locked faster than the runtime's small ones.
  constexpr int64_t kRegisteredFromBytes = int64_t{16} << 20;
  if (bytes >= kRegisteredFromBytes) {
    const std::shared_ptr<void> pages = halfbyte::allocate(Device::cpu(), bytes);
    if (cudaHostRegister(pages.get(), static_cast<size_t>(bytes), cudaHostRegisterPortable) == cudaSuccess) {
      return {pages.get(), [pages](void* locked) {
                cudaDeviceSynchronize();  // as cudaFreeHost does: a copy may still be under way
                cudaHostUnregister(locked);
              }};
    }
    cudaGetLastError();
  }
  void* memory = nullptr;
  check(cudaMallocHost(&memory, static_cast<size_t>(bytes)), "allocating page-locked host memory");
  return {memory, cudaFreeHost};
}

int64_t free_bytes(int index) {
  select(index);
  size_t unused = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&unused, &total), "reading free memory");
  return static_cast<int64_t>(unused);
}

void copy(const Copy& rows, const Stream& stream) {
  if (rows.rows == 1 || (rows.source_stride_bytes == rows.row_bytes && rows.target_stride_bytes == rows.row_bytes)) {
    check(cudaMemcpyAsync(rows.target, rows.source, rows.rows * rows.row_bytes, cudaMemcpyDefault, native(stream)),
          "a copy");
  } else {
    check(cudaMemcpy2DAsync(rows.target, rows.target_stride_bytes, rows.source, rows.source_stride_bytes,
                            rows.row_bytes, rows.rows, cudaMemcpyDefault, native(stream)),
          "a copy");
  }
  if (!stream) synchronize(stream);
}

void fill_zero(void* target, int64_t bytes, const Stream& stream) {
  check(cudaMemsetAsync(target, 0, static_cast<size_t>(bytes), native(stream)), "clearing memory");
}

Stream make_stream(int index) {
  select(index);
  cudaStream_t stream = nullptr;
  // A blocking stream: a copy with no stream is then ordered against it.
  check(cudaStreamCreate(&stream), "creating a stream");
  return {stream, cudaStreamDestroy};
}

void synchronize(const Stream& stream) { check(cudaStreamSynchronize(native(stream)), "running queued work"); }

Event record(const Stream& stream) {
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "creating an event");
  Event event(created, cudaEventDestroy);
  check(cudaEventRecord(created, native(stream)), "recording an event");
  return event;
}

void wait(const Stream& stream, const Event& event) {
  check(cudaStreamWaitEvent(native(stream), static_cast<cudaEvent_t>(event.get())), "waiting for an event");
}

Graph capture(const Stream& stream, const std::function<void()>& work) {
  // Relaxed, so that the step's arena may grow while it is recorded.
  check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeRelaxed), "starting a graph");
  cudaGraph_t recorded = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(native(stream), &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    cudaGetLastError();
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
