// Loading one part of the pipeline while the one before it computes.
#pragma once

#include <atomic>
#include <future>

#include "jobs/h3/sample/h3_memory.h"

namespace halfbyte::jobs {

/// Work on a thread of its own, which is told to stop and is waited for when this goes.
class EarlyLoad {
 public:
  /// `work` calls its argument often, which throws once it should stop. Its own errors are dropped: whatever needs the
  /// weights loads the rest, and meets them again.
  explicit EarlyLoad(std::function<void(const models::Poll&)> work);
  ~EarlyLoad();
  EarlyLoad(const EarlyLoad&) = delete;
  EarlyLoad& operator=(const EarlyLoad&) = delete;

 private:
  std::atomic<bool> stops_ = false;
  std::future<void> done_;
};

/// Brings the tensors of `checkpoint` whose names start with `prefix` into the page cache.
void read_ahead(const io::Checkpoint& checkpoint, std::string_view prefix, const models::Poll& poll);

}  // namespace halfbyte::jobs
