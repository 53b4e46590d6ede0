#include "ops/elementwise.h"

#include <numbers>

#include "support/support.h"

namespace halfbyte::test {
namespace {

class LayerNormOp : public BackendTest {};

TEST_P(LayerNormOp, MatchesTheFormulaInFloat64OnRowsFarFromZero) {
  for (const int64_t cols : {7, 300, 1152}) {
    const Tensor x = random_normal({5, cols + 3}, DType::f32, 0, /*mean=*/30);
    const Tensor gain = random_normal({cols}, DType::f32, 1);
    const Tensor bias = random_normal({cols}, DType::f32, 2);
    std::vector<float> expected;
    for (int64_t row = 0; row < x.rows(); ++row) {
      const auto* values = x.row<float>(row);
      double mean = 0;
      double square = 0;
      for (int64_t k = 0; k < cols; ++k) mean += values[k] / static_cast<double>(cols);
      for (int64_t k = 0; k < cols; ++k) square += std::pow(values[k] - mean, 2) / static_cast<double>(cols);
      for (int64_t k = 0; k < cols; ++k) {
        const double normal = (values[k] - mean) / std::sqrt(square + 0.25);
        expected.push_back(static_cast<float>(normal * gain.data<float>()[k] + bias.data<float>()[k]));
      }
    }
    const Tensor actual =
        ops::layer_norm(ctx(), x.to(device()).slice_cols(0, cols), gain.to(device()), bias.to(device()), 0.25F);
    // An f32 mean near 30 is good to a few units of 2e-6.
    EXPECT_LE(relative_error(actual, Tensor::from(expected)), 1e-5) << cols;
  }
}

TEST_P(LayerNormOp, BothKindsOfGeluMatchTheirFormulas) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor x = random_normal({3, 301}, dtype);
    std::vector<float> exact;
    std::vector<float> approximate;
    for (const double value : x.floats()) {
      exact.push_back(static_cast<float>(value * std::erfc(-value / std::numbers::sqrt2) / 2));
      const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3));
      approximate.push_back(static_cast<float>(value / (1 + std::exp(-2 * inner))));
    }
    // The two kinds are 2e-4 apart; one rounding to bf16 is up to 4e-3.
    const double bound = dtype == DType::f32 ? 1e-6 : 4e-3;
    EXPECT_LE(relative_error(ops::gelu(ctx(), x.to(device()), Gelu::erf), Tensor::from(exact)), bound);
    EXPECT_LE(relative_error(ops::gelu(ctx(), x.to(device()), Gelu::tanh), Tensor::from(approximate)), bound);
  }
}

HB_TEST_ON_EVERY_BACKEND(LayerNormOp);

}  // namespace
}  // namespace halfbyte::test
