#include "selftest/trial.h"

#include <cmath>

#include "formats/codecs.h"

namespace halfbyte::selftest {
namespace {

/// The 8-bit floats of a host tensor as f32; any other as it is.
Tensor readable(const Tensor& result) {
  if (result.dtype() != DType::e4m3 && result.dtype() != DType::e8m0) return result;
  Tensor values = Tensor::empty(result.shape(), DType::f32);
  for (int64_t row = 0; row < result.rows(); ++row) {
    for (int64_t col = 0; col < result.cols(); ++col) {
      const uint8_t code = result.row<uint8_t>(row)[col];
      values.row<float>(row)[col] = result.dtype() == DType::e4m3 ? decode_e4m3(code) : decode_e8m0(code);
    }
  }
  return values;
}

}  // namespace

Tensor Side::activations(const Shape& shape, uint64_t seed, float mean) const {
  const Tensor values = random_normal(shape, ctx.dtype(), seed, mean);
  return put(widens ? values.to(DType::f32) : values);
}

Tensor Side::floats(const Shape& shape, uint64_t seed, float mean) const {
  return put(random_normal(shape, DType::f32, seed, mean));
}

Tensor Side::counting(int64_t first, int64_t count, int64_t step) const {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(first + i * step);
  return put(Tensor::from(values));
}

TokenPositions Side::run_of(int64_t first, int64_t rows) const {
  return {counting(0, rows, 0), counting(first, rows), true};
}

Trial against_unrounded(std::string name, double bound, const Setup& setup) {
  return {std::move(name), bound, setup, [setup](const Side& side) {
            return setup({side.reference, side.reference, true})(side.reference);
          }};
}

double error_of(const Trial& trial, const Step& step, const Side& side) {
  Results actual = step(side.ctx);
  for (Tensor& result : actual) result = side.ctx.download(result);
  const Results expected =
      trial.expect ? trial.expect(side) : trial.setup({side.reference, side.reference})(side.reference);
  HB_ASSERT(!actual.empty() && actual.size() == expected.size());
  double largest = 0;
  for (size_t i = 0; i < actual.size() && !std::isnan(largest); ++i) {
    const double error = relative_error(readable(actual[i]), readable(expected[i]));
    if (!(error <= largest)) largest = error;
  }
  return largest;
}

void add_all_trials(Plan& plan) {
  for (const auto add_trials :
       {add_linear_trials, add_prepare_trials, add_elementwise_trials, add_sampling_trials, add_attention_trials,
        add_delta_net_trials, add_indexed_attention_trials, add_expert_trials, add_hyper_connection_trials,
        add_vae_trials, add_solver_trials, add_backward_trials})
    add_trials(plan);
}

}  // namespace halfbyte::selftest
