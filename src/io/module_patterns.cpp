#include "io/module_patterns.h"

#include <cmath>

#include "core/error.h"
#include "io/limits.h"

namespace halfbyte::io {
namespace {

constexpr size_t kMostPatterns = 4096;
constexpr int64_t kMostTries = 4'000'000;
constexpr double kMostGrowth = 16384;

// regcomp copies what a repetition or an anchor applies to, so each can double the automaton, and a count n can make
// it n^2 times as large. Back-references and word boundaries cost without bound, and are no use in a module's name.
double growth_of(const std::string& pattern) {
  double growth = 1;
  bool in_count = false;
  for (size_t at = 0; at < pattern.size(); ++at) {
    const char letter = pattern[at];
    in_count = letter == '{' || (in_count && letter != '}');
    if (letter == '\\') {
      if (in_count || std::string_view("dw._-").find(pattern[++at]) == std::string_view::npos) return INFINITY;
    } else if (in_count && letter >= '0' && letter <= '9') {
      growth *= 16;
    } else if (std::string_view("*+?^$({").find(letter) != std::string_view::npos) {
      growth *= 2;
    }
  }
  return growth;
}

/// From Python's syntax. Inside POSIX's brackets a backslash is a letter, so an escape becomes a class.
std::string to_posix(const std::string& pattern) {
  std::string posix;
  bool in_brackets = false;
  for (size_t at = 0; at < pattern.size(); ++at) {
    const char letter = pattern[at];
    if (letter == '\\') {
      const char escaped = pattern[++at];
      const std::string members = escaped == 'd'   ? "0-9"
                                  : escaped == 'w' ? "[:alnum:]_"
                                                   : cat("[.", pattern.substr(at, 1), ".]");
      posix += in_brackets ? members : cat("[", members, "]");
      continue;
    }
    posix += letter;
    if (!in_brackets && pattern.compare(at, 3, "(?:") == 0) at += 2;
    in_brackets = letter == '[' || (in_brackets && letter != ']');
  }
  return posix;
}

std::shared_ptr<regex_t> compile(const std::string& pattern, const std::string& where) {
  require(std::ssize(pattern) <= kLongestNameBytes && growth_of(pattern) <= kMostGrowth, where, ": the pattern '",
          pattern.substr(0, 100), "' is too long or too intricate; simplify the patterns in the adapter's config");
  const std::string posix = to_posix(pattern);
  auto compiled = std::make_unique<regex_t>();
  require(regcomp(compiled.get(), cat("(^|\\.)(", posix, ")$").c_str(), REG_EXTENDED | REG_NOSUB) == 0, where,
          ": cannot read the pattern '", pattern, "'; simplify the patterns in the adapter's config");
  return {compiled.release(), [](regex_t* done) {
            regfree(done);
            delete done;
          }};
}

}  // namespace

bool ModulePatterns::matches(const std::string& pattern, const std::string& name, const std::string& where) {
  std::shared_ptr<regex_t>& compiled = compiled_[pattern];
  require(compiled_.size() <= kMostPatterns && ++tries_ <= kMostTries, where, " passes the limit of ", kMostPatterns,
          " patterns or of ", kMostTries,
          " pairs of a pattern and a module; simplify the patterns in the adapter's config");
  if (!compiled) compiled = compile(pattern, where);
  return regexec(compiled.get(), name.c_str(), 0, nullptr, 0) == 0;
}

}  // namespace halfbyte::io
