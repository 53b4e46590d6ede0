#pragma once

#include "kernels/operands.h"

namespace halfbyte::kernels {

/// The slot of position 0 of the sequence that `row` belongs to. All tensors are on the host.
inline int64_t first_slot(const KvCache& cache, const TokenPositions& places, int64_t row) {
  return cache.first_slots ? cache.first_slots.data<int32_t>()[places.sequences.data<int32_t>()[row]] : 0;
}

}  // namespace halfbyte::kernels
