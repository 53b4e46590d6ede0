#include "core/host_memory.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "core/device.h"

namespace halfbyte::test {
namespace {

constexpr int64_t kBytes = 1 << 20;

/// A fresh mapping holds zeros.
std::shared_ptr<void> marked(int64_t bytes, char mark) {
  std::shared_ptr<void> memory = map_host_memory(bytes);
  *static_cast<char*>(memory.get()) = mark;
  return memory;
}

char mark_of(const std::shared_ptr<void>& memory) { return *static_cast<char*>(memory.get()); }

TEST(ReusedHostMemory, GivesBackWhatWasFreedOnlyWithinItsScopeAndThread) {
  if (kAllocatesExactly) GTEST_SKIP() << "nothing is pooled under AddressSanitizer";
  std::shared_ptr<void> survivor;
  {
    const ReusedHostMemory reuse;
    survivor = marked(kBytes, 1);
    std::thread([freed = marked(kBytes, 2)]() mutable {
      freed.reset();
      EXPECT_EQ(mark_of(map_host_memory(kBytes)), 0);
    }).join();
    EXPECT_EQ(mark_of(map_host_memory(2 * kBytes)), 0);
    const std::shared_ptr<void> again = map_host_memory(kBytes);
    EXPECT_EQ(mark_of(again), 2);
    EXPECT_EQ(mark_of(map_host_memory(kBytes)), 0);
  }
  EXPECT_EQ(mark_of(survivor), 1);
  survivor.reset();
  EXPECT_EQ(mark_of(map_host_memory(kBytes)), 0);
}

TEST(ReusedHostMemory, KeepsAtMost256Megabytes) {
  const ReusedHostMemory reuse;
  std::vector<std::shared_ptr<void>> buffers(100);
  for (std::shared_ptr<void>& buffer : buffers) buffer = marked(50'000'000, 1);
  std::ranges::fill(buffers, nullptr);
  int reused = 0;
  for (std::shared_ptr<void>& buffer : buffers) reused += mark_of(buffer = map_host_memory(50'000'000));
  EXPECT_EQ(reused, kAllocatesExactly ? 0 : 5);
}

}  // namespace
}  // namespace halfbyte::test
