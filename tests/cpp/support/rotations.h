// ParoQuant's formulas in float64, written apart from the library's.
#pragma once

#include <cmath>
#include <vector>

#include "formats/rotate_pairs.h"
#include "support/support.h"

namespace halfbyte::test {

/// The rounds alone, or their inverse. `theta` is [rounds * cols / 2].
inline void turn_in_f64(std::vector<double>& v, const Tensor& pairs, const std::vector<double>& theta,
                        bool inverse = false) {
  const int64_t cols = pairs.cols();
  for (int64_t step = 0; step < pairs.rows(); ++step) {
    const int64_t round = inverse ? pairs.rows() - 1 - step : step;
    const auto* channels = pairs.row<int16_t>(round);
    for (int64_t slot = 0; slot < cols / 2; ++slot) {
      const double angle = (inverse ? -1 : 1) * theta[round * cols / 2 + slot];
      double& first = v[slot / 64 * 128 + channels[2 * slot]];
      double& second = v[slot / 64 * 128 + channels[2 * slot + 1]];
      const double turned = std::cos(angle) * first + std::sin(angle) * second;
      second = std::cos(angle) * second - std::sin(angle) * first;
      first = turned;
    }
  }
}

inline std::vector<double> doubles(const Tensor& tensor) {
  const std::vector<float> values = tensor.floats();
  return {values.begin(), values.end()};
}

/// rot(x * channel_scales), as host f32.
inline Tensor rotated_in_f64(const Tensor& x, const PairRotation& rotation) {
  const std::vector<double> theta = doubles(rotation.theta);
  std::vector<float> result;
  for (int64_t row = 0; row < x.rows(); ++row) {
    std::vector<double> v = doubles(x.slice_rows(row, row + 1));
    for (size_t k = 0; k < v.size(); ++k) v[k] *= rotation.channel_scales.data<float>()[k];
    turn_in_f64(v, rotation.pairs, theta);
    result.insert(result.end(), v.begin(), v.end());
  }
  return Tensor::from(result, x.shape());
}

inline LinearWeights rotated_layer(int64_t rows, int64_t cols, uint64_t seed, int64_t rounds = kMostRotationRounds) {
  return {.matrix = random_matrix(Format::mxfp4, rows, cols, seed),
          .bias = random_normal({rows}, DType::f32, seed),
          .rotation = draw_rotation(Random(seed), rounds, cols)};
}

}  // namespace halfbyte::test
