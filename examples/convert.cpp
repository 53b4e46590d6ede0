// Quantises a checkpoint to NVFP4, and prints the report with each layer's error.
#include <halfbyte/convert.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: convert MODEL OUTPUT\n";
    return 2;
  }
  std::cout << halfbyte::convert(argv[1], argv[2], {.to = "nvfp4"}).report << '\n';
  return 0;
} catch (const halfbyte::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
