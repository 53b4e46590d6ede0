#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/device.h"
#include "halfbyte/error.h"

namespace halfbyte {

class Arena;

/// A failed allocation. Where it fails only the shortage is known, so the job above adds how to need less.
class OutOfMemory : public Error {
 public:
  /// `shortage` says what was wanted, such as "2.0 GB more is needed".
  OutOfMemory(Device device, std::string_view shortage);

  /// Throws this again with the sentence `advice`, in place of any earlier one.
  [[noreturn]] void advise(std::string_view advice) const;
  /// Also gives back what the failed job took from `arena`, which would stand in a smaller job's way.
  [[noreturn]] void advise(Arena& arena, std::string_view advice) const;

 private:
  OutOfMemory(Device device, const std::string& opening, std::string_view advice);

  Device device_;
  size_t opening_length_;
};

}  // namespace halfbyte
