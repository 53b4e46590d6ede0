#include "io/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>

#include "core/error.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

// Runs that share a new folder each make it and, if they write nothing, remove it: it can vanish between two calls.
constexpr int kAttempts = 100;
constexpr std::string_view kHiddenPrefix = ".halfbyte-";
constexpr std::string_view kHiddenSuffix = ".partial";
// Otherwise filling a cache would take time by the square of its files.
constexpr int kMostEntriesSwept = 1000;
// Some network file systems show a lock only to the machine that holds it.
constexpr std::chrono::hours kLongestRunElsewhere{24};

// Links are resolved, so that output goes where a link points and the link stays.
fs::path resolve(const std::string& destination) {
  require(!destination.empty(), "the output path is empty");
  std::error_code problem;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const fs::path path = fs::weakly_canonical(fs::absolute(destination, problem), problem);
    if (!problem) return path.has_filename() ? path : path.parent_path();
  }
  fail("cannot write ", destination, ": ", problem.message());
}

dev_t disk_of(const fs::path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_dev : 0;
}

void check_replaceable(const std::string& destination, const fs::path& target, Staging::Kind kind) {
  std::error_code problem;
  const fs::file_status status = fs::status(target, problem);
  if (!fs::exists(status)) return;
  if (kind == Staging::Kind::file) {
    require(fs::is_regular_file(status), "cannot write ", destination, ": it exists and is not an ordinary file");
  } else {
    require(fs::is_directory(status) && fs::is_empty(target, problem), destination,
            " already exists and is not an empty folder; remove it or choose another output");
    require(disk_of(target) == disk_of(target.parent_path()), destination,
            " is a mount point, which cannot be replaced in one step; name a new folder inside it");
  }
}

fs::path first_missing(fs::path folder) {
  fs::path missing;
  for (std::error_code problem; !fs::exists(folder, problem) && folder.has_relative_path();) {
    missing = folder;
    folder = folder.parent_path();
  }
  return missing;
}

std::string prefix_of_this_machine() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return cat(kHiddenPrefix, static_cast<uint32_t>(std::hash<std::string_view>{}(name.data())), "-");
}

// NFS locks only what is open for writing.
int open_for_lock(const fs::path& path, bool is_folder) {
  return open(path.c_str(), (is_folder ? O_RDONLY : O_WRONLY) | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

void remove_leftovers(const fs::path& folder, const std::string& own_prefix) {
  std::error_code problem;
  fs::directory_iterator item(folder, problem);
  for (int seen = 0; !problem && item != fs::end(item) && seen < kMostEntriesSwept; item.increment(problem), ++seen) {
    const std::string name = item->path().filename();
    if (!name.starts_with(kHiddenPrefix) || !name.ends_with(kHiddenSuffix)) continue;
    std::error_code gone;
    const auto day_ago = fs::file_time_type::clock::now() - kLongestRunElsewhere;
    if (!name.starts_with(own_prefix) && item->last_write_time(gone) > day_ago) continue;
    const int descriptor = open_for_lock(item->path(), item->is_directory(gone));
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) fs::remove_all(item->path(), gone);
    close(descriptor);
  }
}

// Returns the descriptor, or -1 with `errno` set. EEXIST asks for another name.
int create_locked(const fs::path& path, Staging::Kind kind) {
  const bool is_folder = kind == Staging::Kind::folder;
  if (is_folder && mkdir(path.c_str(), 0777) != 0) return -1;
  const int descriptor =
      is_folder ? open_for_lock(path, true) : open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return -1;
  // Until it is locked, another process may take it for a leftover. Where there are no locks, none does.
  const bool is_taken = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (!is_taken && access(path.c_str(), F_OK) == 0) return descriptor;
  close(descriptor);
  errno = EEXIST;
  return -1;
}

std::vector<fs::path> files_of_input(const fs::path& input) {
  constexpr std::array kClipSuffixes{".mp4", ".y4m", ".wav", ".latents.safetensors"};
  std::error_code problem;
  if (!fs::is_directory(input, problem)) return {input, input.parent_path() / "config.json"};
  std::vector<fs::path> files;
  for (fs::directory_iterator item(input, problem), end; !problem && item != end; item.increment(problem)) {
    const auto is_of = [&](const char* suffix) { return item->path().native().ends_with(suffix); };
    if (std::ranges::none_of(kClipSuffixes, is_of)) files.push_back(item->path());
  }
  return files;
}

}  // namespace

Staging::Staging(const std::string& destination, Kind kind) : destination_(destination) {
  const fs::path target = resolve(destination);
  check_replaceable(destination, target, kind);
  target_ = target;
  first_made_parent_ = first_missing(target.parent_path());
  std::error_code problem;
  const std::string prefix = prefix_of_this_machine();
  remove_leftovers(target.parent_path(), prefix);
  static std::atomic<int> serial;
  for (int attempt = 0; attempt < kAttempts;) {
    fs::create_directories(target.parent_path(), problem);
    if (!problem) {
      const fs::path hidden = target.parent_path() / cat(prefix, getpid(), "-", serial++, kHiddenSuffix);
      descriptor_ = create_locked(hidden, kind);
      const int error = errno;
      if (descriptor_ >= 0) {
        path_ = hidden;
        return;
      }
      if (error == EEXIST) continue;
      problem.assign(error, std::generic_category());
    }
    ++attempt;
  }
  discard();
  fail("cannot write ", destination, ": ", problem.message());
}

Staging::~Staging() {
  if (!published_) discard();
  close(descriptor_);
}

void Staging::check(bool succeeded) const {
  if (!succeeded) fail("cannot write ", destination_, ": ", std::generic_category().message(errno));
}

void Staging::require_room(int64_t bytes) const {
  struct statvfs disk {};
  if (fstatvfs(descriptor_, &disk) != 0 || disk.f_blocks == 0) return;
  const auto free_bytes = static_cast<int64_t>(std::min(static_cast<double>(disk.f_bavail * disk.f_frsize), 0x1p62));
  require(bytes <= free_bytes, "cannot write ", destination_, ": it needs ", format_bytes(bytes), ", and the disk has ",
          format_bytes(free_bytes), " free");
}

void Staging::resize(int64_t bytes) const { check(ftruncate(descriptor_, bytes) == 0); }

void Staging::write(std::string_view data, int64_t offset) const {
  while (!data.empty()) {
    const int64_t written = pwrite(descriptor_, data.data(), data.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    data.remove_prefix(static_cast<size_t>(written));
    offset += written;
  }
}

void Staging::flush() const { check(fsync(descriptor_) == 0 || errno == EINVAL); }

void Staging::publish(Replace replace) {
  // A network file system may report a full disk only when a descriptor is closed.
  const int twin = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  check(twin < 0 || close(twin) == 0);
  const unsigned flags = replace == Replace::no ? RENAME_NOREPLACE : 0;
  int result = renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target_.c_str(), flags);
  if (result != 0 && errno == EINVAL) {  // NFS has no such flag
    require_absent(destination_);
    result = rename(path_.c_str(), target_.c_str());
  }
  if (result != 0 && (errno == EEXIST || errno == ENOTEMPTY))
    fail(destination_, " already exists: it appeared during this run, and is left as it is; choose another output");
  check(result == 0);
  published_ = true;
}

void Staging::discard() noexcept {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
  if (first_made_parent_.empty()) return;
  for (fs::path folder = fs::path(target_).parent_path(); folder.native().size() >= first_made_parent_.size();) {
    rmdir(folder.c_str());
    folder = folder.parent_path();
  }
}

void require_absent(const std::string& path) {
  std::error_code problem;
  require(!fs::exists(path, problem), path, " already exists; remove it or choose another output");
}

void require_writable(const std::string& path, const std::vector<std::string>& inputs) {
  const Staging trial(path, Staging::Kind::file);
  const fs::path target = resolve(path);
  std::error_code problem;
  if (!fs::exists(target, problem)) return;
  for (const std::string& input : inputs) {
    for (const fs::path& file : files_of_input(input)) {
      require(!fs::equivalent(file, target, problem), path, " is an input of this run",
              fs::is_directory(input, problem) ? " or lies among them" : "",
              file == path ? "" : cat(", as ", file.string()), "; choose another output");
    }
  }
}

void write_text_file(const std::string& path, std::string_view text) {
  Staging staging(path, Staging::Kind::file);
  staging.write(text, 0);
  staging.publish();
}

}  // namespace halfbyte::io
