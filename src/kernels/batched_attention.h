#pragma once

#include "kernels/operands.h"
#include "kernels/tiers.h"

namespace halfbyte::kernels {

/// Exact, unmasked attention within each run of `sequence_rows` rows. This version takes one run at a time.
class BatchedAttention {
 public:
  static const BatchedAttention& on_cpu(Tier tier);
  static const BatchedAttention& on_gpu(Tier tier);
  virtual ~BatchedAttention() = default;

  virtual void attend(Context& ctx, const Heads& heads, int64_t sequence_rows, const Tensor& out) const;
};

}  // namespace halfbyte::kernels
