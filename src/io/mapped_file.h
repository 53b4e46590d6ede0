#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/tensor.h"

namespace halfbyte::io {

/// A whole file, mapped read-only.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view contents() const { return {data_, static_cast<size_t>(size_)}; }
  int64_t size() const { return size_; }

  /// u8 [count]. The view keeps the file mapped, and gives its pages back to the system with its last owner.
  Tensor view(int64_t offset, int64_t count) const;

 private:
  friend class BulkReader;
  struct ViewOwner;

  void drop_pages(int64_t offset, int64_t count) const;
  /// A new descriptor, or -1 if the path no longer leads to this file.
  int reopen() const;

  std::string path_;
  std::pair<uint64_t, uint64_t> identity_;  ///< its device and inode
  char* data_ = nullptr;
  int64_t size_ = 0;
};

/// Copies out of a contiguous host tensor, on any number of threads. A large view of a file is read from the file:
/// mapping its pages and unmapping them on one thread would take about as long as the copy.
class BulkReader {
 public:
  explicit BulkReader(Tensor source);
  ~BulkReader();
  BulkReader(const BulkReader&) = delete;
  BulkReader& operator=(const BulkReader&) = delete;

  /// Both `offset` and `count` are in bytes.
  void copy(int64_t offset, int64_t count, void* target) const;

 private:
  Tensor source_;
  const MappedFile* file_ = nullptr;
  int descriptor_ = -1;
};

/// Asks the system to start reading a view that is about to be read whole.
void prefetch(const Tensor& view);

}  // namespace halfbyte::io
