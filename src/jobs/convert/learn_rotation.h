// Learns a layer's rotation on its own output error.
//
// The squared error of a row of weights over some inputs is e^T G e, with G = X^T X. Rounding errors in different
// groups of 128 channels are uncorrelated, so only G's diagonal blocks count, and each group is a problem of its own.
#pragma once

#include <cstdint>
#include <functional>

#include "core/random.h"
#include "core/thread_pool.h"
#include "formats/pair_rotation.h"

namespace halfbyte::jobs {

/// Zeros f32 [cols / 128, 128, 128], for the diagonal blocks of X^T X.
Tensor empty_moments(int64_t cols);
/// Adds the rows of host f32 x.
void add_moments(const Tensor& x, const Tensor& moments, ThreadPool& threads);

struct LearnedRotation {
  PairRotation rotation;  ///< exact in f16
  /// The output's relative error in MXFP4, without the rotation and with it, estimated as it is minimised.
  double error_before = 0;
  double error_after = 0;
};

constexpr int64_t kUsualRotationSteps = 200;

/// Draws pairs and learns angles and channel scales for host f32 `weights`. Without `moments` every input counts alike,
/// and the scales stay 1.
/// A group that does not improve is left unturned. `poll` is called now and then, on the calling thread.
/// The result does not depend on the thread count.
LearnedRotation learn_rotation(const Tensor& weights, const Tensor& moments, int64_t steps, const Random& random,
                               ThreadPool& threads, const std::function<void()>& poll = {});

}  // namespace halfbyte::jobs
