// What shortens a language model's step beyond `Kernels`. `ops/attention.h` and `ops/likeliest.h` have the formulas.
#pragma once

#include "kernels/operands.h"
#include "kernels/tiers.h"

namespace halfbyte::kernels {

class DecodingKernels {
 public:
  static const DecodingKernels& on_cpu(Tier tier);
  static const DecodingKernels& on_gpu(Tier tier);
  virtual ~DecodingKernels() = default;

  /// Returns false, having done nothing, if no one kernel does both.
  virtual bool try_transform_and_append(Context& /*ctx*/, const Heads& /*heads*/, const HeadTransform& /*transform*/,
                                        const RowPlaces& /*places*/, const KvCache& /*cache*/) const {
    return false;
  }
  virtual void find_likeliest(Context& ctx, const Tensor& logits, const Tensor& ids) const = 0;
};

}  // namespace halfbyte::kernels
