#include "core/error.h"

#include <array>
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

}  // namespace halfbyte
