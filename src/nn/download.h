#pragma once

#include "core/context.h"

namespace halfbyte::nn {

/// A result that is fetched later, without waiting for the work that was queued after it.
class Download {
 public:
  /// The work that writes `source` has been queued, and none will change it.
  Download(Context& ctx, Tensor source);

  /// Waits for that work, and gives a host copy.
  Tensor fetch() const;

 private:
  Tensor source_;
  gpu::Event written_;
};

}  // namespace halfbyte::nn
