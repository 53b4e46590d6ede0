#pragma once

namespace halfbyte {

/// While this lives, the calling thread's `ThreadPool` jobs run on another library's OpenMP threads. Those spin between
/// that library's jobs, so a second set of workers would have to fight them for the cores.
class BorrowedThreads {
 public:
  /// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all have.
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  /// Null borrows nothing.
  explicit BorrowedThreads(Parallel parallel);
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;
  ~BorrowedThreads();

 private:
  Parallel outer_;
};

}  // namespace halfbyte
