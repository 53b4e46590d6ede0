// halfbyte_fuzz --target=NAME CORPUS [libFuzzer's flags]. The seeds are written into the folder CORPUS first.
#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>
#include <regex>
#include <set>

#include "core/error.h"
#include "fuzz/mutator.h"
#include "fuzz/sketch.h"
#include "fuzz/targets.h"
#include "support/scratch_folder.h"

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace halfbyte::fuzz {
namespace {

namespace fs = std::filesystem;

std::string scramble(std::string bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

/// The readers' own string literals: every key, suffix and choice that they look for.
std::vector<std::string> words_of(const Target& target) {
  const std::regex literal(R"re("([\w.-]{2,40})")re");
  std::set<std::string> words;
  for (const fs::path path : fs::recursive_directory_iterator(HALFBYTE_SOURCES)) {
    const std::string name = path.lexically_relative(HALFBYTE_SOURCES);
    if (std::ranges::none_of(target.sources, [&](std::string_view start) { return name.starts_with(start); })) continue;
    const std::string text = read_bytes(path);
    for (std::sregex_iterator match(text.begin(), text.end(), literal), end; match != end; ++match)
      words.insert((*match)[1]);
  }
  return {words.begin(), words.end()};
}

struct Session {
  const Target* target = nullptr;
  test::ScratchFolder scratch;
  std::optional<Mutator> mutator;
};

Session& session() {
  static Session only;
  return only;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::vector<std::string> words(*arguments + 1, *arguments + *count);
  const auto is_named = [&](const Target& known) { return words[0] == cat("--target=", known.name); };
  require(words.size() >= 2 && std::ranges::any_of(targets(), is_named), "usage: halfbyte_fuzz --target=NAME CORPUS");
  const Target& target = *std::ranges::find_if(targets(), is_named);
  const std::vector<std::string> seeds = target.seeds(session().scratch / ".");
  for (size_t index = 0; fs::is_directory(words[1]) && index < seeds.size(); ++index)
    write_bytes(cat(words[1], "/seed-", index), seeds[index]);
  session().target = &target;
  session().mutator.emplace(seeds, words_of(target), scramble);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  accepts([&] { session().target->read({reinterpret_cast<const char*>(data), size}, session().scratch / "."); });
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  const std::string changed = session().mutator.value()({reinterpret_cast<const char*>(data), size}, seed);
  size = std::min(changed.size(), max_size);
  std::memcpy(data, changed.data(), size);
  return size;
}

}  // namespace halfbyte::fuzz
// NOLINTEND(readability-identifier-naming)
