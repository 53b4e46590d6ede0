#include "kernels/rotations.h"

#include <cmath>

#include "core/error.h"
#include "kernels/shuffle_plan.h"

namespace halfbyte::kernels {

Rotations pack_rotations(const std::vector<PairRotation>& rotations, const std::vector<int64_t>& ends,
                         bool with_shuffles) {
  const int64_t count = std::ssize(rotations);
  HB_ASSERT(count >= 1 && count <= Partitions::kMost && ends.size() == rotations.size());
  const int64_t rounds = rotations[0].rounds();
  const int64_t cols = rotations[0].cols();
  Rotations packed{{static_cast<int>(count)},
                   Tensor::empty({count, cols}, DType::f32),
                   Tensor::empty({count, rounds, cols}, DType::u8),
                   Tensor::empty({count, rounds, cols}, DType::f32)};
  for (int64_t p = 0; p < count; ++p) {
    const PairRotation& rotation = rotations[p];
    HB_ASSERT(rotation.rounds() == rounds && rotation.cols() == cols && cols % kRotationGroup == 0);
    packed.partitions.ends.at(p) = ends[p];
    std::copy_n(rotation.channel_scales.data<float>(), cols, packed.channel_scales.row<float>(p));
    for (int64_t round = 0; round < rounds; ++round) {
      std::copy_n(rotation.pairs.row<int16_t>(round), cols, packed.pairs.row<uint8_t>(p) + round * cols);
      float* turns = packed.turns.row<float>(p) + round * cols;
      for (int64_t slot = 0; slot < cols / 2; ++slot) {
        const float angle = rotation.theta.row<float>(round)[slot];
        turns[2 * slot] = std::cos(angle);
        turns[2 * slot + 1] = std::sin(angle);
      }
    }
  }
  if (with_shuffles) packed.shuffles = plan_shuffles(packed);
  return packed;
}

std::vector<Tensor*> tensors_of(Rotations& rotations) {
  std::vector<Tensor*> present{&rotations.channel_scales, &rotations.pairs, &rotations.turns, &rotations.shuffles};
  std::erase_if(present, [](const Tensor* tensor) { return !*tensor; });
  return present;
}

}  // namespace halfbyte::kernels
