#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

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
  void drop_pages(int64_t offset, int64_t count) const;

  char* data_ = nullptr;
  int64_t size_ = 0;
};

/// Asks the system to start reading a view that is about to be read whole.
void prefetch(const Tensor& view);

}  // namespace halfbyte::io
