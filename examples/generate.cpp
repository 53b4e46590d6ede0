// Continues a sequence of token ids greedily, and prints the new ones as they come.
#include <halfbyte/language_model.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: generate MODEL NEW_TOKENS ID...\n";
    return 2;
  }
  std::vector<int32_t> prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  halfbyte::LanguageModel model(argv[1]);
  const auto print = [](int32_t id) { return static_cast<bool>(std::cout << id << ' ' << std::flush); };
  model.generate(prompt, {.sampling = {.temperature = 0}, .max_tokens = std::stoi(argv[2]), .on_token = print});
  std::cout << '\n';
  std::cerr << model.describe_run() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
