// DeepSeek-V4's norms and RoPE in float64, apart from any kernel.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "core/tensor.h"

namespace halfbyte::test::formulas {

using Vector = std::vector<double>;

constexpr float kEps = 1e-6F;

inline Vector part_of(const Tensor& matrix, int64_t row, int64_t first, int64_t count) {
  const std::vector<float> values = matrix.slice_rows(row, row + 1).slice_cols(first, first + count).floats();
  return {values.begin(), values.end()};
}

inline double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

inline Vector normed(Vector x, const Tensor& gain = {}) {
  const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + kEps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= (gain ? gain.data<float>()[i] : 1) / rms;
  return x;
}

inline std::vector<float> frequencies(int rope_dim) {
  std::vector<float> values;
  for (int i = 0; i < rope_dim; i += 2) values.push_back(std::pow(100.0F, -static_cast<float>(i) / 64));
  return values;
}

inline Vector turned(Vector x, int rope_dim, int position) {
  double* pair = x.data() + x.size() - rope_dim;
  for (const float frequency : frequencies(rope_dim)) {
    const double angle = static_cast<float>(position) * frequency;
    const double even = pair[0];
    pair[0] = even * std::cos(angle) - pair[1] * std::sin(angle);
    pair[1] = even * std::sin(angle) + pair[1] * std::cos(angle);
    pair += 2;
  }
  return x;
}

inline void append(std::vector<float>& all, const Vector& more) { all.insert(all.end(), more.begin(), more.end()); }

inline std::vector<int32_t> counting(int begin, int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), begin);
  return values;
}

inline std::vector<int32_t> integers(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  return {host.data<int32_t>(), host.data<int32_t>() + host.size()};
}

}  // namespace halfbyte::test::formulas
