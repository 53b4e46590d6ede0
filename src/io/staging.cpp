#include "io/staging.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "core/error.h"

namespace halfbyte::io {
namespace {

namespace fs = std::filesystem;

// Runs that share a new folder each make it and, if they write nothing, remove it: it can vanish between two calls.
constexpr int kAttempts = 100;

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

void check_replaceable(const std::string& destination, const fs::path& target, Staging::Kind kind) {
  std::error_code problem;
  const fs::file_status status = fs::status(target, problem);
  if (!fs::exists(status)) return;
  if (kind == Staging::Kind::file) {
    require(fs::is_regular_file(status), "cannot write ", destination, ": it exists and is not an ordinary file");
  } else {
    require(fs::is_directory(status) && fs::is_empty(target, problem), destination,
            " already exists and is not an empty folder; remove it or choose another output");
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

// Returns 0 or the error number.
int create(const fs::path& path, Staging::Kind kind) {
  if (kind == Staging::Kind::folder) return mkdir(path.c_str(), 0777) == 0 ? 0 : errno;
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  return file >= 0 && close(file) == 0 ? 0 : errno;
}

}  // namespace

Staging::Staging(const std::string& destination, Kind kind) : destination_(destination) {
  const fs::path target = resolve(destination);
  check_replaceable(destination, target, kind);
  target_ = target;
  first_made_parent_ = first_missing(target.parent_path());
  std::error_code problem;
  static std::atomic<int> serial;
  for (int attempt = 0; attempt < kAttempts;) {
    fs::create_directories(target.parent_path(), problem);
    if (!problem) {
      const fs::path hidden = target.parent_path() / cat(".halfbyte-", getpid(), "-", serial++, ".partial");
      const int error = create(hidden, kind);
      if (error == 0) {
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
}

void Staging::publish() {
  std::error_code problem;
  fs::rename(path_, target_, problem);
  if (problem) fail("cannot write ", destination_, ": ", problem.message());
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

void require_writable(const std::string& path) { const Staging trial(path, Staging::Kind::file); }

void write_text_file(const std::string& path, std::string_view text) {
  Staging staging(path, Staging::Kind::file);
  std::ofstream file(staging.path(), std::ios::binary);
  file << text;
  file.close();
  require(file.good(), "cannot write ", path, ": ", std::generic_category().message(errno));
  staging.publish();
}

}  // namespace halfbyte::io
