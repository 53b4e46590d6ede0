// Beside GoogleTest's flags, these serve tests/sanitize_kernels.py:
//   --list-kernels   prints every GPU kernel in this program, and runs nothing
//   --watch-kernels  prints the kernels that each test launches, and gives each GPU tensor an allocation of its own
#include <gtest/gtest.h>

#include <iostream>
#include <string_view>

#include "support/kernel_watch.h"

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  halfbyte::test::KernelWatch& watch = halfbyte::test::kernel_watch();
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag == "--list-kernels") {
      for (const auto& [address, name] : watch.names) std::cout << name << '\n';
      return 0;
    }
    watch.is_on = watch.is_on || flag == "--watch-kernels";
  }
  return RUN_ALL_TESTS();
}
