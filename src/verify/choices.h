// Top-k choices, of experts or of compressed rows. Any rounding changes a few, so they are counted and not measured.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/tensor.h"
#include "verify/mistakes.h"

namespace halfbyte::jobs::compare {

/// What one row chose, rising and without repeats.
using Chosen = std::vector<int32_t>;

/// By a stage's last name: a list of indices padded with -1, or a dense view that is 0 where nothing is chosen.
bool lists_choices(std::string_view role);
bool marks_choices(std::string_view role);

/// `stage` is a host f32 matrix, here and below.
std::vector<Chosen> read_choices(std::string_view role, const Tensor& stage);

struct Agreement {
  int64_t choices = 0;
  int64_t shared = 0;
  int64_t differing_rows = 0;

  void add(const Chosen& actual, const Chosen& expected);
  double share() const { return choices > 0 ? static_cast<double>(shared) / static_cast<double>(choices) : 1; }
  /// True if more differ than scores with this relative error explain.
  bool is_beyond(double score_noise) const;
  Cause cause() const;
  /// `name`, `agreement`, `choices` and `differing_rows`.
  Json json(const std::string& name) const;
};

/// An honest run's indexer scores. Their error does not shrink with a score that happens to lie near zero, and early
/// rows have too few to show their usual size.
Tensor with_score_noise(const Tensor& scores, double relative);

}  // namespace halfbyte::jobs::compare
