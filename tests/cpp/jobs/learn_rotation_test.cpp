#include "jobs/convert/learn_rotation.h"

#include <algorithm>
#include <numeric>

#include "formats/quantize.h"
#include "jobs/convert/rotation_loss.h"
#include "nn/linear.h"
#include "support/rotations.h"

namespace halfbyte::test {
namespace {

/// Every 32nd column from `first` is eight times the rest.
Tensor with_outliers(const Shape& shape, int64_t first, uint64_t seed) {
  Tensor values = random_normal(shape, DType::f32, seed);
  for (int64_t i = first; i < values.size(); i += 32) values.data<float>()[i] *= 8;
  return values;
}

Tensor moments_of(const Tensor& x, ThreadPool& threads) {
  Tensor moments = jobs::empty_moments(x.cols());
  jobs::add_moments(x.slice_rows(0, 7), moments, threads);
  jobs::add_moments(x.slice_rows(7, x.rows()), moments, threads);
  return moments;
}

/// The loss of one group in float64, straight from its inputs, with each rounding error frozen as a share of its
/// block's largest magnitude.
class FrozenLoss {
 public:
  FrozenLoss(const Tensor& weights, const Tensor& x, Tensor pairs, const jobs::GroupParameters& at, ThreadPool& threads)
      : theta(doubles(at.theta)), log_alpha(doubles(at.log_alpha)), x_(doubles(x)), pairs_(std::move(pairs)) {
    for (int64_t row = 0; row < weights.rows(); ++row) {
      rows_.push_back(doubles(weights.slice_rows(row, row + 1)));
      const std::vector<double> v = turned(rows_.back());
      const Tensor narrow = Tensor::from(std::vector<float>(v.begin(), v.end()), {1, 128});
      std::vector<double>& share =
          shares_.emplace_back(doubles(quantize(narrow, Format::mxfp4, threads).dequantize(threads)));
      for (int k = 0; k < 128; ++k) share[k] = (share[k] - v[k]) / amax(v, k);
    }
  }

  double operator()() const {
    double loss = 0;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const std::vector<double> v = turned(rows_[row]);
      std::vector<double> error = shares_[row];
      for (int k = 0; k < 128; ++k) error[k] *= amax(v, k);
      turn_in_f64(error, pairs_, theta, /*inverse=*/true);
      for (int k = 0; k < 128; ++k) error[k] /= std::exp(log_alpha[k]);
      for (size_t first = 0; first < x_.size(); first += 128)
        loss += std::pow(std::inner_product(error.data(), error.data() + 128, &x_[first], 0.0), 2);
    }
    return loss;
  }

  std::vector<double> theta;
  std::vector<double> log_alpha;

 private:
  static double amax(const std::vector<double>& v, int k) {
    double largest = 0;
    for (const double *value = &v[k - k % 32], *end = value + 32; value < end; ++value)
      largest = std::fmax(largest, std::fabs(*value));
    return largest;
  }

  std::vector<double> turned(std::vector<double> v) const {
    for (int k = 0; k < 128; ++k) v[k] *= std::exp(log_alpha[k]);
    turn_in_f64(v, pairs_, theta);
    return v;
  }

  std::vector<double> x_;
  Tensor pairs_;
  std::vector<std::vector<double>> rows_;
  std::vector<std::vector<double>> shares_;
};

TEST(RotationLearning, TheGradientMatchesFiniteDifferencesAtLargeAngles) {
  ThreadPool threads(1);
  const Tensor weights = with_outliers({35, 128}, 3, 1);
  const Tensor x = with_outliers({9, 128}, 17, 2);
  const Tensor pairs = draw_pairs(Random(3), 8, 128).pairs;
  const jobs::GroupParameters at{random_normal({8, 64}), Random(4).normal_tensor({128}, 0.3F)};
  const jobs::GroupParameters gradient = jobs::GroupParameters::zeros(8);
  std::vector<int64_t> rows(35);
  std::iota(rows.begin(), rows.end(), 0);
  const double loss = jobs::RotationLoss(weights, pairs, moments_of(x, threads))(at, rows, &gradient);

  FrozenLoss frozen(weights, x, pairs, at, threads);
  EXPECT_NEAR(loss / frozen(), 1, 1e-5);
  const auto compare = [&](std::vector<double>& parameters, const Tensor& found, size_t stride) {
    constexpr double kStep = 1e-6;
    std::vector<float> actual;
    std::vector<float> expected;
    for (size_t i = 0; i < parameters.size(); i += stride) {
      parameters[i] += kStep;
      const double above = frozen();
      parameters[i] -= 2 * kStep;
      expected.push_back(static_cast<float>((above - frozen()) / (2 * kStep)));
      parameters[i] += kStep;
      actual.push_back(found.data<float>()[i]);
    }
    // The library works in f32, and its rounding errors are differences of values ten times their size.
    EXPECT_LE(relative_error(Tensor::from(actual), Tensor::from(expected)), 1e-4);
  };
  compare(frozen.theta, gradient.theta, 21);
  compare(frozen.log_alpha, gradient.log_alpha, 11);
}

TEST(RotationLearning, CutsTheOutputErrorOfALayerWithOutliersOnInputsThatItNeverSaw) {
  Context ctx;
  ThreadPool& threads = ctx.threads();
  const Tensor weights = with_outliers({256, 256}, 3, 1);
  const jobs::LearnedRotation learned = jobs::learn_rotation(
      weights, moments_of(with_outliers({512, 256}, 17, 2), threads), jobs::kUsualRotationSteps, Random(0), threads);
  const Tensor turned = weights.clone();
  WeightRotator(learned.rotation).rotate(turned, threads);

  const RowSource x = RowSource::plain(with_outliers({256, 256}, 17, 3));
  const auto output = [&](const LinearWeights& layer) { return nn::Linear(ctx, {layer})(ctx, x); };
  const Tensor exact = output({QuantMatrix::dense(weights)});
  const double before = relative_error(output({quantize(weights, Format::mxfp4, threads)}), exact);
  const double after =
      relative_error(output({.matrix = quantize(turned, Format::mxfp4, threads), .rotation = learned.rotation}), exact);
  RecordProperty("errors", std::to_string(before) + " to " + std::to_string(after));
  EXPECT_LE(after, 0.6 * before);
  EXPECT_NEAR(learned.error_before / before, 1, 0.1);
  EXPECT_NEAR(learned.error_after / after, 1, 0.1);
}

TEST(RotationLearning, GivesTheSameBitsOnAnyThreadsAndLeavesSilentGroupsAlone) {
  const Tensor weights = with_outliers({40, 384}, 3, 1);
  const Tensor x = random_normal({16, 384});
  copy(Tensor::zeros({40, 128}, DType::f32), weights.slice_cols(0, 128));
  copy(Tensor::zeros({16, 128}, DType::f32), x.slice_cols(128, 256));
  const auto learn = [&](int count) {
    ThreadPool threads(count);
    return jobs::learn_rotation(weights, moments_of(x, threads), 10, Random(0), threads).rotation;
  };
  const PairRotation rotation = learn(1);
  EXPECT_TRUE(same_rotation(rotation, learn(3)));
  EXPECT_TRUE(same_bits(rotation.theta.slice_cols(0, 128), Tensor::zeros({8, 128}, DType::f32)));
  EXPECT_FALSE(same_bits(rotation.theta.slice_cols(128, 192), Tensor::zeros({8, 64}, DType::f32)));
}

}  // namespace
}  // namespace halfbyte::test
