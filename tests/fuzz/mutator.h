#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace halfbyte::fuzz {

/// Changes JSON and sketches a value, a name or a line at a time, so that most results are still well formed.
class Mutator {
 public:
  /// Changes bytes blindly.
  using Scramble = std::function<std::string(std::string)>;

  /// `donors` are inputs to borrow values and lines from, and `words` are further names to try.
  Mutator(std::vector<std::string> donors, std::vector<std::string> words = {}, Scramble scramble = {});

  /// Takes a safetensors file too, and keeps its header's length right.
  std::string operator()(std::string input, uint64_t seed);

 private:
  /// A JSON value. In an object, `key` is where its member begins.
  struct Span {
    size_t key;
    size_t begin;
    size_t end;
  };

  size_t below(size_t count) { return count == 0 ? 0 : random_() % count; }
  template <class Items>
  auto any(const Items& items) {
    return items.empty() ? typename Items::value_type() : items[below(items.size())];
  }
  static std::vector<Span> values_in(std::string_view text);

  std::string change_text(std::string text);
  std::string change_line(std::string line);
  std::string change_scalar(const std::string& token);
  std::string other_number(const std::string& token);
  std::string other_name(const std::string& name);
  std::string borrowed_line();
  std::string borrowed_value();

  std::vector<std::string> lines_;
  std::vector<std::string> words_;
  Scramble scramble_;
  std::mt19937_64 random_;
};

}  // namespace halfbyte::fuzz
