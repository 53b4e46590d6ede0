#pragma once

#include <string>
#include <string_view>

namespace halfbyte::io {

/// A file or folder that is built under a hidden name beside its destination and appears there whole, or not at all.
/// Unless it is published, it is removed on destruction, with any parent folders that were made for it.
class Staging {
 public:
  enum class Kind : bool { file, folder };

  /// A file may replace a file. A folder may replace only an empty folder.
  Staging(const std::string& destination, Kind kind);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Where to write: an empty file or folder.
  const std::string& path() const { return path_; }
  const std::string& destination() const { return destination_; }
  void publish();

 private:
  void discard() noexcept;

  std::string destination_;
  std::string target_;  ///< `destination_`, absolute and with links resolved
  std::string path_;
  std::string first_made_parent_;
  bool published_ = false;
};

/// For outputs that must not replace anything.
void require_absent(const std::string& path);

/// Throws now if a file could not be written at `path` later.
void require_writable(const std::string& path);

/// Writes `text` to `path` atomically.
void write_text_file(const std::string& path, std::string_view text);

}  // namespace halfbyte::io
