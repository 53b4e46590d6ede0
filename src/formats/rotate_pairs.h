// What a `PairRotation` means for weights, on the host. `rot` is its rounds without the channel scales.
#pragma once

#include <cstdint>
#include <vector>

#include "core/random.h"
#include "core/thread_pool.h"
#include "formats/pair_rotation.h"

namespace halfbyte {

/// True if pairs, angles and channel scales are all equal, or both are absent.
bool same_rotation(const PairRotation& a, const PairRotation& b);

/// The rotation of the channels `begin` to `end`, which are multiples of `kRotationGroup`.
PairRotation slice_rotation(const PairRotation& rotation, int64_t begin, int64_t end);

/// Random pairs, with no angle and scales of 1: a rotation that changes nothing yet.
PairRotation draw_pairs(const Random& random, int64_t rounds, int64_t cols);
/// Random pairs, angles all round the circle and scales near 1, each exact in f16.
PairRotation draw_rotation(const Random& random, int64_t rounds, int64_t cols);

/// With angles and scales rounded to f16, as checkpoints hold them.
PairRotation round_for_storage(const PairRotation& rotation);

/// Takes rows of host f32 weights into a rotation's basis and out of it, in place.
class WeightRotator {
 public:
  explicit WeightRotator(const PairRotation& rotation);

  /// W becomes rot(W / channel_scales), which is what a rotated layer quantises.
  void rotate(const Tensor& weights, ThreadPool& threads) const;
  /// The inverse: V becomes the weights that give the same output from an input that is not rotated.
  void unrotate(const Tensor& weights, ThreadPool& threads) const;

 private:
  struct Turn {
    int32_t first;
    int32_t second;
    float cosine;
    float sine;
  };

  std::vector<Turn> turns_;  ///< group by group, and in each round by round
  std::vector<float> scales_;
};

}  // namespace halfbyte
