#pragma once

#include "core/tensor.h"

namespace halfbyte::nn {

struct Loss {
  double value;
  Tensor gradient;
};

/// mean((prediction - target)^2), with the gradient of `weight` times that. Tensors are contiguous host f32.
Loss mean_squared_error(const Tensor& prediction, const Tensor& target, double weight = 1);

/// Of all the values of a contiguous host f32 tensor.
double euclidean_norm(const Tensor& values);

}  // namespace halfbyte::nn
