// Updates to a frozen linear layer. They run beside it, because rounding a merged weight would erase a small one.
#pragma once

#include <vector>

#include "nn/linear.h"

namespace halfbyte::nn {

/// Outputs `first_row` and after gain scale * (x down^T) up^T. The factors are host matrices of any float type.
struct LowRank {
  Tensor down;  ///< [rank, inputs]
  Tensor up;    ///< [rows, rank]
  float scale = 1;
  int64_t first_row = 0;
};

/// A whole difference of weights [rows, inputs] in the same form, with an identity as the smaller factor.
LowRank as_low_rank(const Tensor& difference);

/// The rank of `join_branch(updates)`: the sum of the ranks, padded for the tensor cores.
int64_t joint_rank(const std::vector<LowRank>& updates);

/// One host branch for the sum of `updates`, for activations of `dtype`. Scales stay in f32. Empty if they are.
Branch join_branch(const std::vector<LowRank>& updates, int64_t outputs, DType dtype);

/// The tensors of `branch`, for moving it.
std::vector<Tensor*> tensors_of(Branch& branch);

}  // namespace halfbyte::nn
