// Samples MiniMax-H3 latents from random text embeddings, under any number of LoRAs.
#include <halfbyte/h3_model.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc < 7) {
    std::cerr << "usage: sample MODEL OUTPUT WIDTH HEIGHT FRAMES STEPS [LORA]...\n";
    return 2;
  }
  halfbyte::H3Model model(argv[1]);
  for (int i = 7; i < argc; ++i) std::cerr << model.load_lora(argv[i], {.name = std::to_string(i - 7)}) << '\n';

  const halfbyte::H3Latents latents = model.sample({
      .width = std::stoi(argv[3]),
      .height = std::stoi(argv[4]),
      .frames = std::stoi(argv[5]),
      .steps = std::stoi(argv[6]),
      .output = argv[2],
      .progress = [](int64_t done, int64_t total) { std::cerr << "step " << done << '/' << total << '\n'; },
  });
  std::cout << latents.report << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
