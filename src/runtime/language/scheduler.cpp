#include "runtime/language/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace halfbyte::runtime {

Scheduler::Scheduler(ResidentModel& resident, const SchedulerSettings& settings)
    : resident_(resident), batch_(resident, settings), counters_(batch_.counters()) {}

int64_t Scheduler::submit(std::vector<int32_t> prompt, GenerateSettings settings) {
  batch_.check(settings);
  Continuation continuation(resident_, std::move(prompt), std::move(settings), max_context());
  const std::lock_guard lock(mutex_);
  continuation.event().request = next_request_;
  submitted_.push_back(std::move(continuation));
  woken_.notify_one();
  return next_request_++;
}

void Scheduler::cancel(int64_t request) {
  const std::lock_guard lock(mutex_);
  std::erase_if(submitted_, [&](Continuation& each) { return each.event().request == request; });
  if (is_batch_busy_) cancelled_.push_back(request);
}

bool Scheduler::has_work_locked() const { return is_batch_busy_ || !submitted_.empty(); }

bool Scheduler::has_work() const {
  const std::lock_guard lock(mutex_);
  return has_work_locked();
}

Counters Scheduler::counters() const {
  const std::lock_guard lock(mutex_);
  Counters now = counters_;
  now.waiting += std::ssize(submitted_);
  return now;
}

std::vector<Event> Scheduler::step() {
  const bool has_stepped = batch_.finish_step();
  {
    const std::lock_guard lock(mutex_);
    for (const int64_t request : std::exchange(cancelled_, {})) batch_.cancel(request);
    for (Continuation& continuation : std::exchange(submitted_, {})) batch_.add(std::move(continuation));
    is_batch_busy_ = true;
    counters_ = batch_.counters();
  }
  if (!has_stepped) batch_.work();
  batch_.look_ahead();
  std::vector<Event> events = batch_.take_events();
  const std::lock_guard lock(mutex_);
  counters_ = batch_.counters();
  is_batch_busy_ = counters_.waiting + counters_.running > 0;
  return events;
}

void Scheduler::run(const std::function<void()>& on_events) {
  std::unique_lock lock(mutex_);
  while (true) {
    woken_.wait(lock, [&] { return is_stopped_ || has_work_locked(); });
    if (is_stopped_) return;
    lock.unlock();
    std::vector<Event> events = step();
    // A GPU that has faulted would fail every later request too. Waiting for it throws, which ends the run.
    if (std::ranges::any_of(events, [](const Event& event) { return event.error != nullptr; }))
      resident_.ctx().synchronize();
    lock.lock();
    const bool is_news = gathered_.empty() && !events.empty();
    gathered_.insert(gathered_.end(), std::make_move_iterator(events.begin()), std::make_move_iterator(events.end()));
    if (!is_news) continue;
    lock.unlock();
    on_events();
    lock.lock();
  }
}

std::vector<Event> Scheduler::take_events() {
  const std::lock_guard lock(mutex_);
  return std::exchange(gathered_, {});
}

void Scheduler::stop() {
  const std::lock_guard lock(mutex_);
  is_stopped_ = true;
  woken_.notify_one();
}

}  // namespace halfbyte::runtime
