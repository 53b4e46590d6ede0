#include "core/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "core/device.h"

namespace halfbyte {
namespace {

constexpr int64_t kMostSpareBytes = 256'000'000;

struct Mapping {
  void* memory = nullptr;
  int64_t bytes = 0;

  void unmap() const {
    if (memory != nullptr) munmap(memory, static_cast<size_t>(bytes));
  }
};

thread_local std::shared_ptr<ReusedHostMemory::Spares> current_spares;

}  // namespace

/// A ring, in which the newest takes the place of the oldest. Any thread may free a buffer.
struct ReusedHostMemory::Spares {
  std::mutex lock;
  std::array<Mapping, 64> mappings{};
  size_t next = 0;
  int64_t bytes = 0;

  ~Spares() { std::ranges::for_each(mappings, &Mapping::unmap); }

  void* take(int64_t wanted) {
    const std::lock_guard held(lock);
    auto* const found = std::ranges::find(mappings, wanted, &Mapping::bytes);
    return found == mappings.end() ? nullptr : remove(*found).memory;
  }

  void keep(const Mapping& freed) {
    if (freed.bytes > kMostSpareBytes / 4) return freed.unmap();
    const std::lock_guard held(lock);
    for (size_t place = next; place == next || bytes + freed.bytes > kMostSpareBytes; ++place)
      remove(mappings[place % mappings.size()]).unmap();
    mappings[next++ % mappings.size()] = freed;
    bytes += freed.bytes;
  }

  Mapping remove(Mapping& mapping) {
    bytes -= mapping.bytes;
    return std::exchange(mapping, {});
  }
};

ReusedHostMemory::ReusedHostMemory()
    : outer_(current_spares), spares_(outer_ || kAllocatesExactly ? outer_ : std::make_shared<Spares>()) {
  current_spares = spares_;
}

ReusedHostMemory::ReusedHostMemory(const ReusedHostMemory* other) : outer_(current_spares), spares_(other->spares_) {
  current_spares = spares_;
}

ReusedHostMemory::~ReusedHostMemory() { current_spares = outer_; }

std::shared_ptr<void> map_host_memory(int64_t bytes) {
  void* memory = current_spares ? current_spares->take(bytes) : nullptr;
  if (memory == nullptr) {
    memory = mmap(nullptr, static_cast<size_t>(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(memory, static_cast<size_t>(bytes), MADV_HUGEPAGE);
#endif
  }
  return {memory, [bytes, owner = std::weak_ptr(current_spares)](void* freed) {
            const auto spares = owner.lock();
            spares ? spares->keep({freed, bytes}) : Mapping{freed, bytes}.unmap();
          }};
}

}  // namespace halfbyte
