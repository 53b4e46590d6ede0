// Checks that this machine can train on an H3 checkpoint, and prints the report.
#include <halfbyte/train.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: train_probe MODEL OUTPUT_FOLDER\n";
    return 2;
  }
  const halfbyte::TrainingProbeResult result = halfbyte::probe_training(argv[1], {}, {.output = argv[2]});
  std::cout << result.report << '\n';
  return result.passed ? 0 : 1;
} catch (const halfbyte::Error& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
