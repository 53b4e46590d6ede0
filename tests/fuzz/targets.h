// The readers that are fuzzed. Each may throw `Error`; any other end is a fault.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfbyte::fuzz {

struct Target {
  std::string_view name;
  /// Good inputs, which the library's own writers make in the empty folder `scratch`.
  std::vector<std::string> (*seeds)(const std::string& scratch);
  /// Writes the input's files under `scratch`, then reads all that they hold.
  void (*read)(std::string_view input, const std::string& scratch);
  /// Paths under src/ begin with one of these if their string literals are worth trying as names.
  std::vector<std::string_view> sources;
};

std::span<const Target> targets();

/// False if `step` refuses its input by throwing `Error`.
bool accepts(const std::function<void()>& step);

std::vector<std::string> safetensors_seeds(const std::string& scratch);
std::vector<std::string> index_seeds(const std::string& scratch);
std::vector<std::string> dialect_seeds(const std::string& scratch);
std::vector<std::string> adapter_seeds(const std::string& scratch);
std::vector<std::string> case_seeds(const std::string& scratch);

}  // namespace halfbyte::fuzz
