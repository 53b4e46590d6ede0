#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/tensor.h"
#include "core/transfer.h"
#include "io/bus_guard.h"

namespace halfbyte::io {

/// A whole file, mapped read-only. A mapping shows what others write to the file later, so nothing that outlives a load
/// may be a view: copy what is needed, then call `require_unchanged`.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  /// The file that `view` shows.
  static std::shared_ptr<const MappedFile> of(const Tensor& view);

  std::string_view contents() const { return {data_, static_cast<size_t>(size_)}; }
  int64_t size() const { return size_; }

  /// u8 [count]. The view keeps the file mapped, and gives its pages back to the system with its last owner.
  Tensor view(int64_t offset, int64_t count) const;
  /// Throws if the file was written to or cut short since it was opened. Deleting it, or renaming another over it,
  /// leaves the mapping as it was.
  void require_unchanged() const;

 private:
  friend class FileReader;

  void drop_pages(int64_t offset, int64_t count) const;

  std::string path_;  ///< absolute
  char* data_ = nullptr;
  int64_t size_ = 0;
  std::pair<uint64_t, uint64_t> identity_;  ///< device and inode
  std::pair<int64_t, int64_t> modified_;    ///< seconds and nanoseconds
  std::pair<int64_t, int64_t> touched_;     ///< the ctime, which a new link or mode moves too
  std::string sample_;                      ///< bytes from all over the file
  std::optional<BusGuard> guard_;
};

/// What a `FileReader` does with the pages that it reads.
enum class Pages : bool {
  unmapped,  ///< they never count as this process's memory
  kept,      ///< they stay mapped, though the system may reclaim them. From then on they are read twice as fast.
};

/// Copies from a file on many threads at once. Views would be slow at that, since giving their pages back interrupts
/// every thread. The bytes can be trusted once `require_unchanged` has passed.
class FileReader {
 public:
  FileReader(const MappedFile& file, Pages pages);
  ~FileReader();
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;

  void read(int64_t offset, int64_t count, void* target) const;

 private:
  const MappedFile& file_;
  Pages pages_;
  int descriptor_ = -1;  ///< stays -1 if only the mapping leads to the file
};

/// Asks the system to start reading a view that is about to be read whole.
void prefetch(const Tensor& view);

/// From any tensor to `target`, always with a `read`. A view is read by a `FileReader`, so `require_unchanged` must
/// follow.
Upload upload_of(const Tensor& source, const Tensor& target);

}  // namespace halfbyte::io
