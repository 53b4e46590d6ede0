#include "core/error.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdio>

namespace halfbyte {

namespace detail {

void append(std::string& text, std::string_view part) { text += part; }

void append(std::string& text, double part) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", part);
  text += digits.data();
}

void append(std::string& text, const std::vector<int64_t>& shape) {
  text += '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) text += (axis == 0 ? "" : ", ") + std::to_string(shape[axis]);
  text += ']';
}

void assertion_failed(const char* condition, const char* file, int line) {
  throw std::logic_error(cat("halfbyte has a bug: ", condition, " does not hold at ", file, ":", line));
}

}  // namespace detail

std::string format_bytes(int64_t bytes) {
  if (bytes < 1000) return cat(bytes, " B");
  constexpr std::array kUnits{"kB", "MB", "GB", "TB"};
  double amount = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", amount, kUnits[unit]);
  return text.data();
}

int64_t parse_bytes(std::string_view text) {
  double amount = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::string unit;
  for (; end != text.data() + text.size(); ++end) {
    if (*end != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(*end)));
  }
  if (unit.ends_with('B')) unit.pop_back();
  const bool is_binary = unit.size() == 2 && unit[1] == 'I';
  const size_t power = unit.empty() ? 0 : std::string_view("KMGT").find(unit[0]) + 1;
  const double bytes = amount * std::pow(is_binary ? 1024.0 : 1000.0, static_cast<double>(power));
  require((unit.empty() || (power > 0 && (unit.size() == 1 || is_binary))) && bytes >= 1 && bytes < 1e18, "'", text,
          "' is not a size: write one like 8G, 7.5G, 512M or 8GiB");
  return std::llround(bytes);
}

}  // namespace halfbyte
