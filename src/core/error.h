#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "halfbyte/error.h"

namespace halfbyte {

namespace detail {
void append(std::string& text, std::string_view part);
void append(std::string& text, double part);
void append(std::string& text, const std::vector<int64_t>& shape);

template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
void append(std::string& text, Integer part) {
  text += std::to_string(part);
}

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);
}  // namespace detail

/// Joins strings, numbers and shapes (as "[2, 3]") into one message. Pass a path as `path.string()`.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (detail::append(text, parts), ...);
  return text;
}

/// Throws an `Error`: say where, what was found, what was expected and, if known, what to do.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(cat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

/// A size for people to read, such as "12.5 GB".
std::string format_bytes(int64_t bytes);
/// Reads a size such as "8G", "7.5GB", "512M" or "8GiB". G is 10^9 and Gi is 2^30.
int64_t parse_bytes(std::string_view text);

}  // namespace halfbyte

/// For our own mistakes, never for bad input. Throws std::logic_error in every build type.
#define HB_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::halfbyte::detail::assertion_failed(#condition, __FILE__, __LINE__))
