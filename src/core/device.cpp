#include "core/device.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "core/error.h"
#include "core/gpu.h"
#include "core/host_memory.h"
#include "core/out_of_memory.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kMappedFromBytes = int64_t{1} << 20;

[[noreturn]] void fail_out_of_memory(int64_t bytes) {
  throw OutOfMemory(Device::cpu(), cat(format_bytes(bytes), " more is needed"));
}

std::string_view gpu_kind() { return gpu::platform() == gpu::Platform::hip ? "hip" : "cuda"; }

Device first_supported() {
  for (int index = 0; index < gpu::count(); ++index) {
    if (gpu::why_unsupported(gpu::properties(index)).empty()) return Device::gpu(index);
  }
  return Device::cpu();
}

/// The N of "kind:N"; 0 without one, and -1 if it is no number.
int index_in(std::string_view text) {
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) return 0;
  int index = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data() + colon + 1, end, index).ptr == end ? index : -1;
}

void require_built(std::string_view text, gpu::Platform wanted) {
  if (gpu::platform() == wanted) return;
  const char* remedy = wanted == gpu::Platform::hip
                           ? "HIP kernels; for an AMD GPU, install it again with CMAKE_ARGS=-DHALFBYTE_HIP=ON"
                           : "CUDA kernels; for an NVIDIA GPU, install it again with nvcc on PATH and "
                             "CMAKE_ARGS=-DHALFBYTE_CUDA=ON";
  fail("cannot use ", text, ": this build of halfbyte has no ", remedy,
       gpu::platform() == gpu::Platform::none ? "" : cat(". This one is for --device ", gpu_kind()));
}

}  // namespace

std::string name_of(Device device) { return device.is_gpu() ? cat(gpu_kind(), ":", device.gpu_index) : "cpu"; }

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "auto") return first_supported();
  const std::string_view kind = text.substr(0, text.find(':'));
  const int index = index_in(text);
  require((kind == "cuda" || kind == "hip") && index >= 0, "unknown device '", text,
          "': expected auto, cpu, cuda, cuda:N, hip or hip:N");
  require_built(text, kind == "hip" ? gpu::Platform::hip : gpu::Platform::cuda);
  if (gpu::count() == 0) fail("cannot use ", text, ": ", gpu::why_absent());
  require(index < gpu::count(), "cannot use ", text, ": this machine has ", gpu::count(), " GPU(s), counted from 0");
  const std::string reason = gpu::why_unsupported(gpu::properties(index));
  require(reason.empty(), "cannot use ", text, ": ", reason);
  return Device::gpu(index);
}

int64_t available_bytes(Device device) {
  if (!device.is_gpu()) return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  // On unified memory the runtime counts the page cache as used, and a checkpoint that was just read fills it.
  const bool is_unified = gpu::properties(device.gpu_index).has_unified_memory;
  return std::max(gpu::free_bytes(device.gpu_index), is_unified ? reclaimable_host_bytes() : 0);
}

int64_t reclaimable_host_bytes(const std::string& meminfo) {
  std::ifstream file(meminfo);
  int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == "MemAvailable:") file >> kibibytes;
  }
  return kibibytes * 1024;
}

std::shared_ptr<void> allocate(Device device, int64_t bytes) {
  bytes = bytes > 0 ? bytes : 1;
  if (device.is_gpu()) return gpu::allocate(device.gpu_index, bytes);
  if (!kAllocatesExactly) bytes = round_up(bytes, kAlignment);
  if (bytes >= kMappedFromBytes) {
    std::shared_ptr<void> mapped = map_host_memory(bytes);
    if (!mapped) fail_out_of_memory(bytes);
    return mapped;
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, kAlignment, static_cast<size_t>(bytes)) != 0) fail_out_of_memory(bytes);
  return {memory, [](void* allocated) { std::free(allocated); }};
}

}  // namespace halfbyte
