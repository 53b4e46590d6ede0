#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "runtime/language/batch.h"

namespace halfbyte::runtime {

/// Runs requests as they come and go, each as it would run alone. `Batch` has the policy.
///
/// One thread at a time calls `step` or `run`, and no other job of the model may run meanwhile. Any thread may call the
/// rest, which never wait for the model.
class Scheduler {
 public:
  Scheduler(ResidentModel& resident, const SchedulerSettings& settings);

  /// The most tokens of one request, its prompt and answer together.
  int64_t max_context() const { return batch_.max_context(); }
  /// Returns the request's number, which counts up from 0. Throws if the prompt or the settings are wrong.
  int64_t submit(std::vector<int32_t> prompt, GenerateSettings settings);
  /// The request gets no event from any later step. One that is unknown or has ended is ignored.
  void cancel(int64_t request);
  bool has_work() const;
  Counters counters() const;

  /// Runs one chunk of a prompt or one decode step, and returns at most one event for each request. A failure is an
  /// event of the requests that it struck.
  std::vector<Event> step();

  /// Steps until `stop`, and sleeps while there is no work. Events gather for `take_events`, and `on_events` is called
  /// whenever there come to be some.
  void run(const std::function<void()>& on_events);
  std::vector<Event> take_events();
  void stop();

 private:
  bool has_work_locked() const;

  ResidentModel& resident_;
  Batch batch_;

  mutable std::mutex mutex_;  ///< for all below
  std::condition_variable woken_;
  std::vector<Continuation> submitted_;
  std::vector<int64_t> cancelled_;
  std::vector<Event> gathered_;
  Counters counters_;
  int64_t next_request_ = 0;
  bool is_batch_busy_ = false;
  bool is_stopped_ = false;
};

}  // namespace halfbyte::runtime
