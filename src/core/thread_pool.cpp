#include "core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/borrowed_threads.h"
#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kSpinsBeforeSleep = 1 << 13;

thread_local BorrowedThreads::Parallel borrowed = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  std::this_thread::yield();
#endif
}

template <class Value>
void await_change(const std::atomic<Value>& value, Value seen) {
  for (int spin = 0; spin < kSpinsBeforeSleep; ++spin) {
    if (value.load() != seen) return;
    relax();
  }
  value.wait(seen);
}

}  // namespace

BorrowedThreads::BorrowedThreads(Parallel parallel) : outer_(std::exchange(borrowed, parallel)) {}

BorrowedThreads::~BorrowedThreads() { borrowed = outer_; }

int available_cores() {
  int64_t cores = std::max(1U, std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
#endif
  return static_cast<int>(cores);
}

// The caller waits for tasks, not for workers, so a worker that the system has put aside delays nothing.
struct ThreadPool::State {
  std::mutex one_job;
  const void* task = nullptr;
  Call call = nullptr;
  int64_t count = 0;
  std::mutex failing;
  std::exception_ptr failure;
  std::atomic<int64_t> failed_index = 0;  ///< `count` unless a task has thrown
  std::atomic<bool> stopping = false;
  alignas(64) std::atomic<uint32_t> generation = 0;
  alignas(64) std::atomic<int64_t> unclaimed = 0;
  alignas(64) std::atomic<int64_t> unfinished = 0;
  std::atomic<int> borrowed_workers = 0;
  std::vector<std::thread> workers;

  void work(int worker) {
    int64_t finished = 0;
    // A claim holds its job open until `unfinished` falls, so the job's fields cannot change under it.
    for (int64_t left = unclaimed.fetch_sub(1); left > 0; left = unclaimed.fetch_sub(1), ++finished) {
      const int64_t index = count - left;
      try {
        if (index < failed_index) call(task, index, worker);
      } catch (...) {
        const std::lock_guard lock(failing);
        if (index < failed_index) failure = std::current_exception(), failed_index = index;
      }
    }
    if (finished > 0 && unfinished.fetch_sub(finished) == finished) unfinished.notify_all();
  }

  void serve(int worker) {
    for (uint32_t seen = 0;;) {
      await_change(generation, seen);
      seen = generation;
      if (stopping) return;
      work(worker);
    }
  }

  ~State() {
    stopping = true;
    ++generation;
    generation.notify_all();
    for (std::thread& worker : workers) worker.join();
  }
};

ThreadPool::ThreadPool(int threads)
    : size_(threads == 0 ? available_cores() : threads), state_(std::make_unique<State>()) {
  require(threads >= 0 && threads <= kMostThreads, "threads must be from 1 to ", kMostThreads,
          ", or 0 for all cores; got ", threads);
  try {
    for (int worker = 1; worker < size_; ++worker) state_->workers.emplace_back(&State::serve, state_.get(), worker);
  } catch (const std::system_error& error) {
    fail("cannot start ", size_, " threads, for want of memory or under a limit on processes (", error.what(),
         "); ask for fewer with --threads");
  }
}

ThreadPool::~ThreadPool() = default;

void ThreadPool::run_erased(int64_t count, const void* task, Call call) {
  if (count <= 1 || size_ == 1) {
    for (int64_t index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  State& state = *state_;
  const std::lock_guard lock(state.one_job);
  state.task = task;
  state.call = call;
  state.count = count;
  state.failed_index = count;
  state.unfinished = count;
  state.unclaimed = count;
  if (borrowed != nullptr) {
    const auto join = [](void* job) { static_cast<State*>(job)->work(static_cast<State*>(job)->borrowed_workers++); };
    state.borrowed_workers = 0;
    borrowed(join, &state, static_cast<unsigned>(size_), 0);
  } else {
    ++state.generation;
    state.generation.notify_all();
    state.work(0);
  }
  for (int64_t left = state.unfinished; left != 0; left = state.unfinished) await_change(state.unfinished, left);
  if (state.failed_index < count) std::rethrow_exception(std::exchange(state.failure, nullptr));
}

}  // namespace halfbyte
