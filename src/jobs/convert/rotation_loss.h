// The output error of one group of 128 input channels under a rotation and MXFP4, and its gradient.
//
// With a = log alpha, a row w of the group's weights is replaced by w + e, where
//
//   v = rot(w * alpha)      d = Q(v) - v      e = rot^-1(d) / alpha
//
// and adds e^T G e to the loss, with G the second moments of the group's inputs. Rounding has no gradient, so the one
// given holds d / amax fixed, where amax is the largest magnitude in d's block of v. It therefore sees both ways to
// gain: a smaller block maximum, which means a finer step, and errors that fall on quiet inputs.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/pair_rotation.h"

namespace halfbyte::jobs {

/// What is learned for one group, or the gradient for it: contiguous host f32.
struct GroupParameters {
  Tensor theta;      ///< [rounds, 64]
  Tensor log_alpha;  ///< [128]; the stored channel scales are 1 / alpha

  static GroupParameters zeros(int64_t rounds);
};

class RotationLoss {
 public:
  /// weights: f32 [outputs, 128]  pairs: i16 [rounds, 128]  moments: contiguous f32 [128, 128], symmetric
  RotationLoss(Tensor weights, Tensor pairs, Tensor moments);

  /// The loss of these rows of the weights. Its gradient replaces `gradient`, if that is given.
  double operator()(const GroupParameters& parameters, std::span<const int64_t> rows,
                    const GroupParameters* gradient = nullptr);
  /// The sum of w^T G w, which is what the loss is a share of.
  double signal(std::span<const int64_t> rows);

 private:
  /// Rows go side by side, in the four lanes that every processor has, so that a turn needs no gather.
  using Quad = float __attribute__((vector_size(16)));
  static constexpr int64_t kQuads = 8;
  static constexpr int64_t kStripRows = 4 * kQuads;
  using Channel = std::array<Quad, kQuads>;
  using Strip = std::array<Channel, kRotationGroup>;

  struct Turn {
    int first;
    int second;
    float cosine;
    float sine;
  };

  void set(const GroupParameters& parameters);
  void load(std::span<const int64_t> rows, Strip& strip) const;
  void scale(Strip& strip, bool divides) const;
  void rotate(Strip& strip, bool inverse) const;
  void find_rounding_errors();
  /// Sets `slopes_` to 2 G e for e in `errors_`, and returns the sum of e^T G e.
  double weigh_errors();
  void back_through_rounds(Strip& values, bool inverse, float* theta_gradient);
  void back_through_maxima();
  void backward(const GroupParameters& gradient);

  Tensor weights_;
  Tensor pairs_;
  Tensor moments_;
  std::vector<Turn> turns_;
  std::array<float, kRotationGroup> alpha_{};
  Strip values_{};  ///< w, and then v
  Strip errors_{};  ///< d, and then e
  Strip slopes_{};  ///< of the loss, by whichever of these the backward pass has reached
};

}  // namespace halfbyte::jobs
