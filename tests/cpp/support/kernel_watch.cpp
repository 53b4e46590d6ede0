#include "support/kernel_watch.h"

#include <gtest/gtest.h>

#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "core/arena.h"

namespace halfbyte::test {

KernelWatch& kernel_watch() {
  static KernelWatch watch;
  return watch;
}

std::unique_ptr<Context> make_context(const Options& options) {
  auto context = std::make_unique<Context>(options);
  if (kernel_watch().is_on && options.device.is_gpu())
    context->arena().borrow_from([device = options.device](int64_t bytes) { return allocate(device, bytes); });
  return context;
}

}  // namespace halfbyte::test

#ifdef HALFBYTE_WRAPS_CUDA
// The linker's --wrap sends the CUDA runtime's registrations and launches through these, and fixes their names.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*, void*, void*, int*);
int __real_cudaLaunchKernelExC(const void*, const void*, void**);

void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* symbol, const char* name, int thread_limit,
                                   void* thread, void* block, void* block_size, void* grid_size, int* warp_size) {
  halfbyte::test::kernel_watch().names[kernel] = name;
  __real___cudaRegisterFunction(binary, kernel, symbol, name, thread_limit, thread, block, block_size, grid_size,
                                warp_size);
}

int __wrap_cudaLaunchKernelExC(const void* config, const void* kernel, void** arguments) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, const void*>> printed;
  if (const auto& watch = halfbyte::test::kernel_watch(); watch.is_on) {
    const std::lock_guard lock(mutex);
    if (printed.emplace(::testing::UnitTest::GetInstance()->current_test_info(), kernel).second)
      std::cout << "[ LAUNCHED ] " << watch.names.at(kernel) << '\n' << std::flush;
  }
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#endif
