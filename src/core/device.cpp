#include "core/device.h"

#include <sys/mman.h>

#include <charconv>
#include <cstdlib>

#include "core/error.h"
#include "core/gpu.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kMappedFromBytes = int64_t{1} << 20;

[[noreturn]] void fail_out_of_memory(int64_t bytes) {
  fail("out of host memory: ", format_bytes(bytes), " more is needed");
}

// Large buffers bypass malloc, so that freeing one returns it to the system at once.
std::shared_ptr<void> map_memory(int64_t bytes) {
  const auto length = static_cast<size_t>(bytes);
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail_out_of_memory(bytes);
#ifdef MADV_HUGEPAGE
  madvise(memory, length, MADV_HUGEPAGE);
#endif
  return {memory, [length](void* mapped) { munmap(mapped, length); }};
}

}  // namespace

std::string name_of(Device device) { return device.is_gpu() ? cat("cuda:", device.gpu_index) : "cpu"; }

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "auto") return gpu::count() > 0 && gpu::properties(0).supported() ? Device::gpu() : Device::cpu();
  int index = text == "cuda" ? 0 : -1;
  if (text.starts_with("cuda:")) {
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data() + 5, end, index).ptr != end) index = -1;
  }
  require(index >= 0, "unknown device '", text, "': expected auto, cpu, cuda or cuda:N");
  if (gpu::count() == 0) fail("cannot use ", text, ": ", gpu::why_absent());
  require(index < gpu::count(), "cannot use ", text, ": this machine has ", gpu::count(), " GPU(s), counted from 0");
  const gpu::Properties card = gpu::properties(index);
  require(card.supported(), "cannot use ", text, ": ", card.name, " is sm_", card.capability,
          ", and sm_80 is the oldest supported");
  return Device::gpu(index);
}

std::shared_ptr<void> allocate(Device device, int64_t bytes) {
  bytes = bytes > 0 ? bytes : 1;
  if (device.is_gpu()) return gpu::allocate(device.gpu_index, bytes);
  bytes = round_up(bytes, kAlignment);
  if (bytes >= kMappedFromBytes) return map_memory(bytes);
  void* memory = std::aligned_alloc(kAlignment, static_cast<size_t>(bytes));
  if (memory == nullptr) fail_out_of_memory(bytes);
  return {memory, [](void* allocated) { std::free(allocated); }};
}

}  // namespace halfbyte
