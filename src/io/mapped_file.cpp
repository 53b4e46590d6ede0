#include "io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/error.h"

namespace halfbyte::io {
namespace {

// One fault may map the neighbouring pages too, up to a huge page of them.
constexpr int64_t kFaultReachBytes = int64_t{2} << 20;

int64_t past_boundary(const void* address, int64_t unit) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % static_cast<uintptr_t>(unit));
}

[[noreturn]] void fail_to_open(const std::string& path, int error) {
  struct stat link {};
  const bool dangling = lstat(path.c_str(), &link) == 0;
  require(error != ENOENT, path, " is missing", dangling ? ": it is a link to a file that does not exist" : "");
  fail("cannot read ", path, ": ", std::generic_category().message(error));
}

std::pair<uint64_t, uint64_t> identity_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

std::pair<int64_t, int64_t> time_of(const timespec& time) { return {time.tv_sec, time.tv_nsec}; }

/// A few runs of bytes, each of which ends an equal share of the file. `read(target, count, offset)` fetches one.
template <class Read>
std::string sample_of(int64_t size, const Read& read) {
  const int64_t bytes = std::min<int64_t>(size, 256);
  const int64_t runs = std::min<int64_t>(size / 65536 + 1, 16);
  std::string sample(static_cast<size_t>(runs * bytes), '\0');
  for (int64_t run = 0; run < runs; ++run) read(&sample[run * bytes], bytes, size * (run + 1) / runs - bytes);
  return sample;
}

/// Ordinary stores would first read each line of the target, which only a GPU's copy engine is going to look at.
void copy_past_cache(const char* source, int64_t count, char* target) {
  int64_t done = 0;
#ifdef __SSE2__
  constexpr int64_t kLineBytes = 64;
  constexpr int64_t kAheadBytes = 2048;  // measured on a Xeon, whose own prefetcher stops at each page
  const int64_t whole = past_boundary(target, sizeof(__m128i)) == 0 ? count / kLineBytes * kLineBytes : 0;
  for (; done < whole; done += kLineBytes) {
    __builtin_prefetch(source + std::min(done + kAheadBytes, count - 1), 0, 2);
    for (int64_t at = done; at < done + kLineBytes; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
  }
  _mm_sfence();
#endif
  std::copy_n(source + done, count - done, target + done);
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail_to_open(path, errno);
  struct stat status {};
  const bool regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  size_ = regular ? status.st_size : 0;
  void* memory = size_ == 0 ? nullptr : mmap(nullptr, static_cast<size_t>(size_), PROT_READ, MAP_PRIVATE, file, 0);
  const int error = errno;
  sample_ = sample_of(size_, [&](char* target, int64_t count, int64_t offset) {
    return pread(file, target, static_cast<size_t>(count), offset);
  });
  close(file);
  require(regular, "cannot read ", path, ": it is not an ordinary file");
  if (memory == MAP_FAILED) fail("cannot map ", path, " into memory: ", std::generic_category().message(error));
  data_ = static_cast<char*>(memory);
  std::error_code problem;
  path_ = std::filesystem::canonical(path, problem);
  identity_ = identity_of(status);
  modified_ = time_of(status.st_mtim);
  touched_ = time_of(status.st_ctim);
  guard_.emplace(data_, size_, this);
}

std::shared_ptr<const MappedFile> MappedFile::of(const Tensor& view) {
  const MappedFile* file = BusGuard::file_of(view.data(), view.bytes());
  HB_ASSERT(file != nullptr);
  return file->shared_from_this();
}

void MappedFile::require_unchanged() const {
  struct stat status {};
  const bool is_there = stat(path_.c_str(), &status) == 0 && identity_of(status) == identity_;
  bool is_same = !is_there || (status.st_size == size_ && time_of(status.st_mtim) == modified_);
  // A copy can keep the mtime, and a file that was moved can be written to under its new name.
  if (is_same && (!is_there || time_of(status.st_ctim) != touched_)) {
    is_same = sample_ == sample_of(size_, [&](char* target, int64_t count, int64_t offset) {
                std::copy_n(data_ + offset, count, target);
              });
  }
  require(is_same, path_, " has changed since it was opened; load it again");
  require(!guard_ || !guard_->has_tripped(), path_, " was cut short or became unreadable while it was open");
}

MappedFile::~MappedFile() {
  guard_.reset();
  if (data_ != nullptr) munmap(data_, static_cast<size_t>(size_));
}

Tensor MappedFile::view(int64_t offset, int64_t count) const {
  HB_ASSERT(offset >= 0 && count >= 0 && count <= size_ - offset);
  require_unchanged();
  const auto release = [file = shared_from_this(), offset, count](const void* /*data*/) {
    file->drop_pages(offset, count);
  };
  return Tensor::wrap(data_ + offset, {count}, DType::u8, Device::cpu(), {data_ + offset, release});
}

// Another view of the same pages stays valid: it faults them in again from the page cache.
void MappedFile::drop_pages(int64_t offset, int64_t count) const {
  const int64_t begin = std::max<int64_t>(0, offset - past_boundary(data_ + offset, kFaultReachBytes));
  const int64_t last = offset + count;
  const int64_t end = std::min(size_, last + kFaultReachBytes - past_boundary(data_ + last, kFaultReachBytes));
  madvise(data_ + begin, static_cast<size_t>(end - begin), MADV_DONTNEED);
}

FileReader::FileReader(const MappedFile& file, Pages pages) : file_(file), pages_(pages) {
  if (pages == Pages::kept) return;
  descriptor_ = open(file.path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status {};
  if (descriptor_ >= 0 && (fstat(descriptor_, &status) != 0 || identity_of(status) != file.identity_))
    close(std::exchange(descriptor_, -1));
}

FileReader::~FileReader() {
  if (descriptor_ >= 0) close(descriptor_);
}

void FileReader::read(int64_t offset, int64_t count, void* target) const {
  HB_ASSERT(offset >= 0 && count >= 0 && count <= file_.size_ - offset);
  if (descriptor_ >= 0 && pread(descriptor_, target, static_cast<size_t>(count), offset) == count) return;
  // If the file has lost these bytes, the mapping's guard will say so.
  copy_past_cache(file_.data_ + offset, count, static_cast<char*>(target));
  if (pages_ == Pages::unmapped) file_.drop_pages(offset, count);
}

void prefetch(const Tensor& view) {
  const int64_t lead = past_boundary(view.data(), sysconf(_SC_PAGESIZE));
  madvise(view.data<char>() - lead, static_cast<size_t>(view.bytes() + lead), MADV_WILLNEED);
}

Upload upload_of(const Tensor& source, const Tensor& target) {
  const MappedFile* file = source.device().is_gpu() ? nullptr : BusGuard::file_of(source.data(), source.bytes());
  if (file == nullptr) {
    return {source, target, [first = source.data<std::byte>()](int64_t offset, int64_t bytes, std::byte* room) {
              std::copy_n(first + offset, bytes, room);
            }};
  }
  return {source, target,
          [reader = std::make_shared<FileReader>(*file, Pages::unmapped),
           first = source.data<char>() - file->contents().data()](int64_t offset, int64_t bytes, std::byte* room) {
            reader->read(first + offset, bytes, room);
          }};
}

}  // namespace halfbyte::io
