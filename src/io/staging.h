#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace halfbyte::io {

/// Whether a file may take the place of one that is there, or that another run puts there meanwhile.
enum class Replace : bool { no, yes };

/// A file or folder that is built under a hidden name beside its destination and appears there whole, or not at all.
/// Unless it is published, it is removed on destruction, with any parent folders that were made for it. One whose
/// process was killed is removed by the next that is made in the same folder.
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
  /// Throws unless the disk has room for `bytes`.
  void require_room(int64_t bytes) const;
  /// For a file. Threads may write together.
  void resize(int64_t bytes) const;
  void write(std::string_view data, int64_t offset) const;
  /// Waits for the disk, so that the file is whole even after a power cut.
  void flush() const;
  void publish(Replace replace = Replace::yes);

 private:
  void check(bool succeeded) const;
  void discard() noexcept;

  std::string destination_;
  std::string target_;  ///< `destination_`, absolute and with links resolved
  std::string path_;
  std::string first_made_parent_;
  int descriptor_ = -1;  ///< its lock shows other processes that this one lives
  bool published_ = false;
};

/// For outputs that must not replace anything.
void require_absent(const std::string& path);

/// Throws now if a file could not be written at `path` later, or if it is one of `inputs` under any name. A folder
/// among those stands for its files, but for the clips made there; a file brings the config.json beside it.
void require_writable(const std::string& path, const std::vector<std::string>& inputs = {});

/// Writes `text` to `path` atomically.
void write_text_file(const std::string& path, std::string_view text);

}  // namespace halfbyte::io
