// Top-k choices, of experts or of compressed rows. Any rounding changes a few, so they are counted and not measured.
#pragma once

#include <vector>

#include "core/tensor.h"
#include "verify/mistakes.h"

namespace halfbyte::verify {

/// What one row chose, rising and without repeats.
using Chosen = std::vector<int32_t>;

/// Of a host f32 matrix that is a top-k's `indices` or a view of them.
std::vector<Chosen> read_choices(const models::Stage& stage, const Tensor& values);

struct Agreement {
  int64_t choices = 0;
  int64_t shared = 0;
  int64_t differing_rows = 0;

  void add(const Chosen& actual, const Chosen& expected);
  double share() const { return choices > 0 ? static_cast<double>(shared) / static_cast<double>(choices) : 1; }
  /// True if more differ than scores with this relative error explain.
  bool is_beyond(double score_noise) const;
  Cause cause() const;
};

/// `scores` + `relative` * their RMS. The error of a score does not shrink when it happens to lie near zero, and early
/// rows have too few scores to show their usual size, so the RMS is that of all rows.
Tensor with_score_noise(const Tensor& scores, double relative);

}  // namespace halfbyte::verify
