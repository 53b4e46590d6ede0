#pragma once

#include <cstdint>

namespace halfbyte::io {

class MappedFile;

/// Reading a mapped page that its file has lost, by truncation or an I/O error, raises SIGBUS. While a guard lives,
/// such pages of its range read as zeros instead, and `has_tripped` says so. Any other SIGBUS goes where it went
/// before.
class BusGuard {
 public:
  BusGuard(const void* data, int64_t bytes, const MappedFile* file = nullptr);
  ~BusGuard();
  BusGuard(const BusGuard&) = delete;
  BusGuard& operator=(const BusGuard&) = delete;

  bool has_tripped() const;
  /// The `file` of the guard over these bytes, which the caller keeps alive; or null.
  static const MappedFile* file_of(const void* data, int64_t bytes);

  struct Range;

 private:
  Range* range_;
};

}  // namespace halfbyte::io
