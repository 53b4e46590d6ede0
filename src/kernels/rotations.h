#pragma once

#include <vector>

#include "formats/pair_rotation.h"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// The tables, on the host, of rotations that read the same rows. Rotation p feeds the outputs up to `ends[p]`.
/// Their pairs have been checked. `with_shuffles` adds what the tuned GPU kernels read.
Rotations pack_rotations(const std::vector<PairRotation>& rotations, const std::vector<int64_t>& ends,
                         bool with_shuffles);

/// The tables that are present, for moving them.
std::vector<Tensor*> tensors_of(Rotations& rotations);

}  // namespace halfbyte::kernels
