#pragma once

#include "core/tensor.h"

namespace halfbyte {

/// Channels turn only with others of their own group.
constexpr int kRotationGroup = 128;
constexpr int kMostRotationRounds = 8;

/// ParoQuant's transform of a layer's input, as checkpoints store it. Absent when `theta` is.
///
/// v = x * channel_scales. Then, round by round, slot t of a group turns its channels i = pairs[2t] and
/// j = pairs[2t + 1]: (v[i], v[j]) = (c v[i] + s v[j], c v[j] - s v[i]), with c and s of theta[t].
struct PairRotation {
  Tensor pairs{};           ///< i16 [rounds, cols]; in each round a group's entries are a permutation of 0..127
  Tensor theta{};           ///< f32 [rounds, cols / 2]
  Tensor channel_scales{};  ///< f32 [cols]

  explicit operator bool() const { return static_cast<bool>(theta); }
  int64_t rounds() const { return pairs.rows(); }
  int64_t cols() const { return pairs.cols(); }
};

}  // namespace halfbyte
