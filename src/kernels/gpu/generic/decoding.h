#pragma once

#include "kernels/decoding.h"

namespace halfbyte::kernels {

class GenericDecoding final : public DecodingKernels {
 public:
  bool try_transform_and_append(Context& ctx, const Heads& heads, const HeadTransform& transform,
                                const RowPlaces& places, const KvCache& cache) const override;
  void find_likeliest(Context& ctx, const Tensor& logits, const Tensor& ids) const override;
};

}  // namespace halfbyte::kernels
