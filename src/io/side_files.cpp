#include "io/side_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <limits>

#include "io/mapped_file.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

constexpr std::array kPatterns{"tokenizer*",
                               "special_tokens_map.json",
                               "added_tokens.json",
                               "vocab.*",
                               "merges.txt",
                               "chat_template*",
                               "generation_config.json",
                               "*processor_config.json",
                               "*.tiktoken",
                               "spiece.model",
                               "sentencepiece*.model",
                               "tekken.json",
                               "LICENSE*",
                               "NOTICE*",
                               "modeling_*.py",
                               "configuration_*.py",
                               "tokenization_*.py",
                               "*processing_*.py",
                               "additional_chat_templates/*"};

}  // namespace

std::string dump_config(const Json& config) {
  const std::string largest = Json(std::numeric_limits<double>::max()).dump();
  std::string text = config.dump(2) + "\n";
  for (size_t at = 0; (at = text.find(largest, at)) != std::string::npos;) text.replace(at, largest.size(), "Infinity");
  return text;
}

std::vector<std::string> side_files(const TensorFiles& files) {
  // A lone file often lies among unrelated ones, as in a folder of downloads.
  if (files.is_single_file() && !path_exists(files.folder() + "/config.json")) return {};
  std::vector<std::string> names;
  for (const fs::path inside : {"", "additional_chat_templates"}) {
    std::error_code problem;
    for (fs::directory_iterator item(files.folder() / inside, problem), end; !problem && item != end;
         item.increment(problem)) {
      const std::string name = inside / item->path().filename();
      const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0; };
      std::error_code dangling;
      if (std::ranges::any_of(kPatterns, matches) && !name.ends_with(".safetensors") && !item->is_directory(dangling))
        names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

std::string weights_stem(const TensorFiles& files) {
  constexpr const char* kDiffusers = "diffusion_pytorch_model";
  return fs::path(files.shards().at(0).path()).filename().string().starts_with(kDiffusers) ? kDiffusers : "model";
}

}  // namespace halfbyte::io
