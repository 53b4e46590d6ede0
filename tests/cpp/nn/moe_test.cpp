#include "nn/moe.h"

#include <cmath>

#include "support/support.h"

namespace halfbyte {
namespace {

using test::random_normal;

constexpr int64_t kTokens = 5;
constexpr int64_t kHidden = 32;
constexpr int64_t kInner = 48;
constexpr int64_t kExperts = 3;

/// A dense layer with a bias for each expert.
struct Layers {
  int64_t outputs;
  int64_t inputs;
  Tensor weights = random_normal({kExperts * outputs, inputs}, DType::f32, 1);
  Tensor biases = random_normal({kExperts, outputs}, DType::f32, 2);

  nn::ExpertLinear on(Context& ctx) const {
    const auto read = [this](Context& /*ctx*/, int64_t expert, int64_t /*part*/) {
      return QuantMatrix::dense(weights.slice_rows(expert * outputs, (expert + 1) * outputs));
    };
    return {ctx,
            {.experts = kExperts,
             .rows = outputs,
             .cols = inputs,
             .matrix_bytes = read(ctx, 0, 0).bytes(),
             .read = read,
             .biases = biases},
            nullptr};
  }

  std::vector<double> apply(int64_t expert, const std::vector<double>& x) const {
    std::vector<double> y(biases.row<float>(expert), biases.row<float>(expert) + outputs);
    for (int64_t n = 0; n < outputs; ++n) {
      for (int64_t k = 0; k < inputs; ++k) y[n] += x[k] * weights.row<float>(expert * outputs + n)[k];
    }
    return y;
  }
};

class MoeLayer : public test::BackendTest {};

TEST_P(MoeLayer, AddsEachExpertsBiasesAndNeedsNoSharedExpert) {
  const Layers gate_up{2 * kInner, kHidden};
  const Layers down{kHidden, kInner};
  const Tensor choices = Tensor::from(std::vector<int32_t>{0, 1, 2, 0, 1, 2, 2, 1, 0, 2}, {kTokens, 2});
  const Tensor x = random_normal({kTokens, kHidden}, DType::f32, 3);
  // Equal logits give each of a token's two experts half the weight.
  nn::Linear gate(ctx(), {{QuantMatrix::dense(Tensor::zeros({kExperts, kHidden}, DType::f32))}});
  gate.move_to(device());
  const nn::Moe moe{gate, {.count = 2, .table = choices.to(device())}, gate_up.on(ctx()), down.on(ctx())};

  std::vector<float> expected(kTokens * kHidden);
  for (int64_t pair = 0; pair < choices.size(); ++pair) {
    const int64_t expert = choices.data<int32_t>()[pair];
    const float* token = x.row<float>(pair / 2);
    std::vector<double> h = gate_up.apply(expert, {token, token + kHidden});
    for (int64_t n = 0; n < kInner; ++n) h[n] = h[n] / (1 + std::exp(-h[n])) * h[kInner + n];
    const std::vector<double> y = down.apply(expert, h);
    for (int64_t n = 0; n < kHidden; ++n) expected[pair / 2 * kHidden + n] += static_cast<float>(y[n] / 2);
  }
  // Sums of at most 48 terms in f32, twice.
  EXPECT_LE(test::relative_error(moe.forward(ctx(), x.to(device()), {}, {}), Tensor::from(expected)), 1e-5);
}

HB_TEST_ON_EVERY_BACKEND(MoeLayer);

}  // namespace
}  // namespace halfbyte
