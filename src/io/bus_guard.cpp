#include "io/bus_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace halfbyte::io {

/// The handler walks these without a lock, so they are reused and never freed.
struct BusGuard::Range {
  std::atomic<char*> begin = nullptr;
  std::atomic<char*> end = nullptr;
  std::atomic<bool> has_tripped = false;
  std::atomic<bool> is_taken = true;
  std::atomic<const MappedFile*> file = nullptr;
  Range* next = nullptr;
};

namespace {

std::atomic<BusGuard::Range*> ranges;
struct sigaction earlier_action;

void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  const auto* address = static_cast<char*>(info->si_addr);
  for (BusGuard::Range* range = ranges; range != nullptr && info->si_code == BUS_ADRERR; range = range->next) {
    char* begin = range->begin;
    const char* end = range->end;
    if (address < begin || address >= end || begin != range->begin) continue;
    range->has_tripped = true;
    const auto bytes = static_cast<size_t>(end - begin);
    if (mmap(begin, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
  }
  sigaction(number, &earlier_action, nullptr);
  raise(number);
}

BusGuard::Range* take_range() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_action);
  });
  for (BusGuard::Range* range = ranges; range != nullptr; range = range->next) {
    if (!range->is_taken.exchange(true)) return range;
  }
  auto* range = new BusGuard::Range{.next = ranges};
  while (!ranges.compare_exchange_weak(range->next, range)) {
  }
  return range;
}

const BusGuard::Range* find_range(const void* data, int64_t bytes) {
  const auto* first = static_cast<const char*>(data);
  for (const BusGuard::Range* range = ranges; range != nullptr; range = range->next) {
    const char* begin = range->begin;
    if (first >= begin && first + bytes <= range->end && begin == range->begin) return range;
  }
  return nullptr;
}

}  // namespace

BusGuard::BusGuard(const void* data, int64_t bytes, const MappedFile* file) : range_(take_range()) {
  range_->file = file;
  range_->has_tripped = false;
  range_->begin = static_cast<char*>(const_cast<void*>(data));
  range_->end = range_->begin + bytes;
}

BusGuard::~BusGuard() {
  range_->end = nullptr;
  range_->is_taken = false;
}

const MappedFile* BusGuard::file_of(const void* data, int64_t bytes) {
  const Range* range = find_range(data, bytes);
  return range == nullptr ? nullptr : range->file.load();
}

bool BusGuard::has_tripped() const { return range_->has_tripped; }

}  // namespace halfbyte::io
