#pragma once

#include <deque>

#include "core/context.h"

namespace halfbyte::nn {

/// Keeps the host a few blocks ahead of the GPU and no more. The GPU always has work queued, yet a run that is told
/// to stop has little of it left to finish.
class Pacer {
 public:
  explicit Pacer(Context& ctx);

  /// Marks the end of a block's work, and waits for the end of an earlier block's.
  void end_block();

 private:
  gpu::Stream work_;
  gpu::Stream idle_;
  std::deque<gpu::Event> ends_;
};

}  // namespace halfbyte::nn
