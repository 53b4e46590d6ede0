// The roundings of `kernels/attention_recipe.h`, on f32 host matrices [rows, head_dim], in place.
#pragma once

#include <vector>

#include "kernels/operands.h"

namespace halfbyte::kernels::reference {

/// An f32 copy of one head of x.
Tensor copy_head(const Tensor& x, int64_t head, int64_t head_dim);

/// Centres, balances, rotates and rounds q and k. Their dot products then differ from the true ones by the rounding,
/// and by a constant for each query.
class ScoreRounding {
 public:
  ScoreRounding(const Heads& heads, int64_t key_head);

  /// Both return each row's scale. Each `rows_per_scale` keys share one.
  std::vector<float> round_queries(const Tensor& q) const;
  std::vector<float> round_keys(const Tensor& k, int64_t rows_per_scale) const;

 private:
  std::vector<float> key_means_, balance_;
};

/// Rounds each channel's distance from its mean in `all_values` to E4M3.
class ValueRounding {
 public:
  explicit ValueRounding(const Tensor& all_values);

  /// The distance is rounded after it has been multiplied by `weight`.
  void round(const Tensor& v, float weight = 1) const;
  /// Adds to each channel what it lacks of its mean.
  void restore_means(const Tensor& v) const;

 private:
  std::vector<float> means_, amaxes_;
};

}  // namespace halfbyte::kernels::reference
