// How 32 lanes apply ParoQuant's Givens rotations to one group of 128 channels, in registers.
//
// A lane holds two pairs. Two rounds' pairings join into closed chains, so every pair can keep one of its values and
// send the other on: two shuffles lead from one round to the next, whatever the pairs are.
#pragma once

#include <cstdint>

#include "kernels/operands.h"

namespace halfbyte::kernels {

constexpr int kShuffleLanes = 32;

/// One group's table. A lane's values are, in order: kept and sent of its first pair, kept and sent of its second.
/// Rounds that a rotation lacks turn by nothing.
struct ShufflePlan {
  /// The move before a round, in 16 bits: for each shuffle the lane to read, and which way round the values go.
  static constexpr int kSecondLaneShift = 5;
  static constexpr uint32_t kSwapSent = 1U << 10;      ///< the first shuffle sends the second pair's value
  static constexpr uint32_t kSwapReceived = 1U << 11;  ///< the first shuffle feeds the second pair

  /// c and s of the lane's two pairs: (kept, sent) becomes (c kept + s sent, c sent - s kept).
  float turns[kMostRotationRounds][kShuffleLanes][4];
  float scales[kShuffleLanes][4];                      ///< of the channels that the lane starts with
  uint16_t moves[kShuffleLanes][kMostRotationRounds];  ///< entry 0 is unused
  uint8_t channels[kShuffleLanes][2][4];               ///< that the lane starts with, and ends with
};

/// u8 [partitions * groups, sizeof(ShufflePlan)] on the host.
Tensor plan_shuffles(const Rotations& rotations);

}  // namespace halfbyte::kernels
