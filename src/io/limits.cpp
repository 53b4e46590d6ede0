#include "io/limits.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"

namespace halfbyte::io {

void check_limits(const std::string& name, const Shape& shape, const std::string& where) {
  require(std::ssize(name) <= kLongestNameBytes, where, " has a name of ", name.size(), " bytes, and the limit is ",
          kLongestNameBytes);
  require(std::ssize(shape) <= kHighestRank, where, " has ", shape.size(), " axes, and the limit is ", kHighestRank);
  if (std::ranges::count(shape, 0) == 0) return;
  double elements = 1;
  for (const int64_t extent : shape) elements *= static_cast<double>(std::max<int64_t>(extent, 1));
  require(elements <= kMostUnstoredElements, where, " has the shape ", shape,
          ", which is an impossible size for an empty tensor: its other axes pass the limit of ", kMostUnstoredElements,
          " elements");
}

bool stays_in_folder(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::none_of(path.begin(), path.end(), [](const std::filesystem::path& part) { return part == ".."; });
}

}  // namespace halfbyte::io
