#pragma once

#include <cstdint>
#include <memory>

namespace halfbyte {

/// The cores that this process may use, by its affinity mask and its container's CPU quota.
int available_cores();

/// Workers that spin briefly between jobs and then sleep: a decode step is hundreds of jobs of microseconds each.
class ThreadPool {
 public:
  /// `threads` counts the calling thread; 0 means `available_cores()`.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return size_; }

  /// Calls `task(index, worker)` for each index below `count`, in no fixed order, and rethrows the exception of the
  /// lowest index. `worker` is below `size()` and may pick scratch memory, never a result. Tasks must not call `run`.
  template <class Task>
  void run(int64_t count, const Task& task) {
    run_erased(count, &task, [](const void* erased, int64_t index, int worker) {
      (*static_cast<const Task*>(erased))(index, worker);
    });
  }

 private:
  using Call = void (*)(const void* task, int64_t index, int worker);
  struct State;

  void run_erased(int64_t count, const void* task, Call call);

  int size_;
  std::unique_ptr<State> state_;
};

}  // namespace halfbyte
