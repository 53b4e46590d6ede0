// Holds a checkpoint's fast path against the f32 reference, and prints the report.
#include <halfbyte/check.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: check MODEL\n";
    return 2;
  }
  const halfbyte::CheckResult result = halfbyte::check(argv[1]);
  std::cout << result.report << '\n';
  return result.first_divergence.empty() ? 0 : 1;
} catch (const halfbyte::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
