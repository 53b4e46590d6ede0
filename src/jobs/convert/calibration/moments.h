#pragma once

#include <vector>

#include "core/context.h"

namespace halfbyte::jobs {

/// Sums over a layer's input rows x, each with a weight w and perhaps a target t. They are f32, on the device.
class Moments {
 public:
  /// `targets` is the length of t, or 0.
  Moments(Context& ctx, int64_t inputs, int64_t targets = 0);

  /// Without `weights` each row has the weight 1. `targets` is typed as x.
  void add(const Tensor& x, const std::vector<float>& weights = {}, const Tensor& targets = {});
  /// Adds only these rows of x.
  void add_rows(const Tensor& x, const std::vector<int32_t>& rows);
  /// Adds the inputs of `other`, as if they were only `rows` rows.
  void add_prior(const Moments& other, double rows);

  /// How many rows there were. A light one counts for less, but a heavy one for no more.
  double rows() const { return rows_; }
  /// A new matrix with the sum of w x^T x.
  Tensor gram() const;
  /// The sum of w t^T x; absent without targets.
  const Tensor& cross() const { return cross_; }

 private:
  void accumulate(const Tensor& x, std::vector<int32_t> rows, std::vector<float> weights, const Tensor& targets);

  Context& ctx_;
  Tensor lower_;  ///< of `gram`, up to each band's end
  Tensor cross_;
  double rows_ = 0;
};

}  // namespace halfbyte::jobs
