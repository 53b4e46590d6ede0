#include "nn/loss.h"

#include <cmath>

#include "core/error.h"

namespace halfbyte::nn {

Loss mean_squared_error(const Tensor& prediction, const Tensor& target, double weight) {
  HB_ASSERT(prediction.shape() == target.shape());
  const auto count = static_cast<double>(prediction.size());
  Loss loss{0, Tensor::empty(prediction.shape(), DType::f32)};
  for (int64_t i = 0, size = prediction.size(); i < size; ++i) {
    const double error = double{prediction.data<float>()[i]} - target.data<float>()[i];
    loss.value += error * error;
    loss.gradient.data<float>()[i] = static_cast<float>(2 * weight / count * error);
  }
  loss.value /= count;
  return loss;
}

double euclidean_norm(const Tensor& values) {
  double squares = 0;
  for (int64_t i = 0, size = values.size(); i < size; ++i) {
    const double value = values.data<float>()[i];
    squares += value * value;
  }
  return std::sqrt(squares);
}

}  // namespace halfbyte::nn
