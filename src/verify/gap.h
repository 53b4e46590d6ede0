// How far apart two large host matrices are, for checks that have fixed bounds and need no noise floor.
#pragma once

#include <cstdint>
#include <string>

#include "core/json.h"
#include "core/tensor.h"
#include "core/thread_pool.h"

namespace halfbyte::jobs::compare {

class Gap {
 public:
  /// Adds the elements of two matrices of one shape, in any float types.
  void add(const Tensor& actual, const Tensor& expected, ThreadPool& threads);

  /// |actual - expected| / |expected| in L2; infinite if either holds NaN.
  double relative() const;
  int64_t elements() const { return elements_; }
  /// Elements that are unequal.
  int64_t differing() const { return differing_; }
  /// A report's stage: `name`, `max_abs`, `mean_abs`, `relative`, `cosine` and `differing`.
  Json json(const std::string& name) const;

 private:
  void add(const float* actual, const float* expected, int64_t count);
  void add(const Gap& other);

  int64_t elements_ = 0;
  int64_t differing_ = 0;
  double largest_ = 0;
  double sum_ = 0;
  double squares_ = 0;
  double actual_squares_ = 0;
  double expected_squares_ = 0;
};

}  // namespace halfbyte::jobs::compare
