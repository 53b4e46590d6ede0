// Rows of host tensors as vectors of f32.
#pragma once

#include <vector>

#include "core/tensor.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels::reference {

inline std::vector<float> load_row(const Tensor& tensor, int64_t row) {
  return tensor.slice_rows(row, row + 1).floats();
}

inline void store_row(const std::vector<float>& values, const Tensor& tensor, int64_t row) {
  store_floats(values.data(), tensor.cols(), tensor.dtype(), tensor.row(row));
}

struct RoundTo {
  DType dtype;
  float operator()(float value) const {
    return dtype == DType::bf16 ? RoundToBf16{}(value) : dtype == DType::f16 ? decode_f16(encode_f16(value)) : value;
  }
};

inline float amax_of(const float* values, int64_t count) {
  float amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = grow_amax(amax, values[i]);
  return amax;
}

inline double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

inline float inverse_rms(const float* values, int64_t count, float eps) {
  return static_cast<float>(1 / std::sqrt(dot(values, values, count) / static_cast<double>(count) + eps));
}

}  // namespace halfbyte::kernels::reference
