// What a file may ask for. Each limit is far above any real model's; docs/reference/limits.md has them all.
#pragma once

#include <cstdint>
#include <string>

#include "core/tensor.h"

namespace halfbyte::io {

constexpr int64_t kLargestHeaderBytes = 100'000'000;
constexpr int64_t kMostTensors = 1'000'000;
constexpr int64_t kMostShards = 10'000;
constexpr int64_t kLongestNameBytes = 1024;
constexpr int64_t kHighestRank = 16;
/// Of a tensor that its file does not pay for in bytes: an empty one, counted without its axes of 0, or a view that
/// repeats its storage.
constexpr int64_t kMostUnstoredElements = int64_t{1} << 26;

/// Throws if a tensor that a file describes has too long a name or too many axes, or is empty and vast.
void check_limits(const std::string& name, const Shape& shape, const std::string& where);

/// True for a path that an index may name. It is judged as text: in a Hub cache every file is a link that leaves the
/// folder.
bool stays_in_folder(const std::string& name);

}  // namespace halfbyte::io
