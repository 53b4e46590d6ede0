#include <cmath>
#include <numeric>

#include "core/error.h"
#include "formats/quantize.h"
#include "io/stored_layer.h"
#include "jobs/convert/calibration/feedback.h"
#include "jobs/convert/calibration/moments.h"
#include "jobs/convert/calibration/paused_run.h"
#include "nn/linear.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using Matrix = std::vector<std::vector<double>>;

Matrix widened(const Tensor& host) {
  Matrix matrix;
  for (int64_t row = 0; row < host.rows(); ++row)
    matrix.emplace_back(host.row<float>(row), host.row<float>(row) + host.cols());
  return matrix;
}

/// Strongly correlated, with a rising diagonal, so that the solver leaves its order alone.
Tensor rising_metric(int64_t size, uint64_t seed) {
  const Matrix x = widened(random_normal({size, size / 2}, DType::f32, seed, /*mean=*/0.5F));
  const auto dot = [&](int64_t i, int64_t j) {
    return std::inner_product(x[i].begin(), x[i].end(), x[j].begin(), 0.0);
  };
  Tensor metric = Tensor::empty({size, size}, DType::f32);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j < size; ++j) {
      const double correlation = i == j ? 1.1 : dot(i, j) / std::sqrt(dot(i, i) * dot(j, j));
      metric.row<float>(i)[j] = static_cast<float>(correlation * std::sqrt((10 + i) * (10 + j)));
    }
  }
  return metric;
}

/// Of `metric` with its diagonal raised as `Cholesky` says, by Gauss-Jordan elimination.
Matrix inverse_of(const Tensor& metric) {
  Matrix a = widened(metric);
  for (size_t k = 0; k < a.size(); ++k) a[k][k] *= 1.001;
  for (size_t k = 0; k < a.size(); ++k) {
    const double pivot = std::exchange(a[k][k], 1);
    for (double& value : a[k]) value /= pivot;
    for (size_t i = 0; i < a.size(); ++i) {
      const double factor = i == k ? 0 : std::exchange(a[i][k], 0);
      for (size_t j = 0; j < a.size(); ++j) a[i][j] -= factor * a[k][j];
    }
  }
  return a;
}

/// The optimal brain surgeon's step: for an error of 1 at `last`, how far each earlier value must move. Then `last`
/// leaves the inverse.
std::vector<double> eliminate(Matrix& inverse, int64_t last) {
  std::vector<double> moves(last);
  for (int64_t i = 0; i < last; ++i) {
    moves[i] = -inverse[i][last] / inverse[last][last];
    for (int64_t j = 0; j < last; ++j) inverse[i][j] += moves[i] * inverse[last][j];
  }
  return moves;
}

/// trace(G E H E^T), with the identity for an absent G.
double loss_of(const Tensor& weights, const Tensor& rounded, const Tensor& h, const Tensor& g) {
  Matrix errors = widened(weights);
  double loss = 0;
  for (int64_t i = 0; i < weights.size(); ++i) errors[i / h.rows()][i % h.rows()] -= rounded.data<float>()[i];
  for (int64_t row = 0; row < weights.rows(); ++row) {
    for (int64_t j = 0; j < h.rows(); ++j) {
      const double pull = std::inner_product(errors[row].begin(), errors[row].end(), h.row<float>(j), 0.0);
      for (int64_t other = 0; other < weights.rows(); ++other)
        loss += pull * errors[other][j] * (g ? g.row<float>(row)[other] : other == row ? 1.0 : 0.0);
    }
  }
  return loss;
}

class Calibration : public BackendTest {
 protected:
  static constexpr int64_t kRows = 41;
  static constexpr int64_t kCols = 288;  // two panels and a part
  static constexpr float kGlobalScale = 0x1p-7F;

  Fp4Rows round(const Tensor& weights, Format format, const Tensor& h, const Tensor& g = {}) {
    std::optional<jobs::Cholesky> outputs;
    if (g) outputs = jobs::factor_outputs(ctx(), g.to(device()));
    return jobs::round_with_feedback(ctx(), weights.to(device()), format, format == Format::nvfp4 ? kGlobalScale : 1,
                                     jobs::factor_inputs(ctx(), h.to(device()), format), outputs ? &*outputs : nullptr);
  }

  Tensor values_of(const Fp4Rows& rows) { return QuantMatrix::pack(rows, ctx().threads()).dequantize(ctx().threads()); }
};

TEST_P(Calibration, CholeskySolvesInAnyOrderOfUnevenTiles) {
  const Tensor a = rising_metric(150, 0);
  const Tensor b = random_normal({7, 150}, DType::f32, 1);
  std::vector<int32_t> order(150);
  for (int32_t i = 0; i < 150; ++i) order[i] = i * 7 % 150;
  const Matrix inverse = inverse_of(a);
  std::vector<float> expected;
  for (const std::vector<double>& row : widened(b)) {
    for (const std::vector<double>& col : inverse)
      expected.push_back(static_cast<float>(std::inner_product(row.begin(), row.end(), col.begin(), 0.0)));
  }
  const Tensor actual = jobs::Cholesky(ctx(), a.to(device()), order, 64).solve(ctx(), b.to(device()));
  // f32's 6e-8, times a condition number near 300 once the diagonal is scaled away.
  EXPECT_LE(relative_error(ctx().download(actual), Tensor::from(expected)), 5e-5);
}

TEST_P(Calibration, CholeskyRefusesNan) {
  const Tensor a = rising_metric(20, 0);
  a.row<float>(9)[3] = NAN;
  EXPECT_TRUE(fails_with([&] { jobs::factor_outputs(ctx(), a.to(device())); }, {"NaN"}));
}

TEST_P(Calibration, MomentsAreWeightedSumsOverAllCalls) {
  const Tensor x = random_normal({45, 80}, DType::f32, 0);
  const Tensor targets = random_normal({45, 24}, DType::f32, 1);
  std::vector<float> weights(45, 1);
  weights[0] = 100;
  weights[44] = 0.25F;
  jobs::Moments moments(ctx(), 80, 24);
  moments.add(x.to(device()), weights, targets.to(device()));
  moments.add_rows(x.to(device()), {5, 5});
  const auto sums = [&](const Tensor& left, double of_row_5) {
    std::vector<float> all;
    for (int64_t at = 0; at < left.cols() * 80; ++at) {
      double sum = 0;
      for (int64_t m = 0; m < 45; ++m)
        sum += (m == 5 ? of_row_5 : weights[m]) * left.row<float>(m)[at / 80] * x.row<float>(m)[at % 80];
      all.push_back(static_cast<float>(sum));
    }
    return Tensor::from(all);
  };
  // Sums of 47 f32 products.
  EXPECT_LE(relative_error(ctx().download(moments.gram()), sums(x, 3)), 1e-6);
  EXPECT_LE(relative_error(ctx().download(moments.cross()), sums(targets, 1)), 1e-6);
  EXPECT_EQ(moments.rows(), 46.25);
}

// The textbook's form works with the inverses, and updates all that is not yet rounded after each step.
TEST_P(Calibration, EachCodeIsTheNearestToTheOptimalBrainSurgeonsTarget) {
  constexpr int64_t kGroupRows = 16;
  const Tensor weights = random_normal({kRows, kCols}, DType::f32, 0);
  const Tensor h = rising_metric(kCols, 1);
  const Tensor g = rising_metric(kRows, 2);
  Matrix inverse = inverse_of(h);
  Matrix col_moves(kCols);
  for (int64_t j = kCols - 1; j >= 0; --j) col_moves[j] = eliminate(inverse, j);
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const Fp4Rows rows = round(weights, format, h, g);
    const Matrix rounded = widened(values_of(rows));
    Matrix targets = widened(weights);
    Matrix at_start_of_group = targets;
    inverse = inverse_of(g);
    double worst = 0;
    for (int64_t row = kRows - 1; row >= 0; --row) {
      if ((row + 1) % kGroupRows == 0) at_start_of_group = targets;
      std::vector<double> own = at_start_of_group[row];
      for (int64_t j = kCols - 1; j >= 0; --j) {
        const uint8_t byte = rows.block_scales.row<uint8_t>(row)[j / io::block_cols_of(format)];
        const double scale = format == Format::nvfp4 ? decode_e4m3(byte) * kGlobalScale : decode_e8m0(byte);
        const double nearest = decode_e2m1(encode_e2m1(static_cast<float>(own[j] / scale))) * scale;
        worst = std::max(worst, (std::abs(own[j] - rounded[row][j]) - std::abs(own[j] - nearest)) / scale);
        for (int64_t i = 0; i < j; ++i) own[i] += col_moves[j][i] * (own[j] - rounded[row][j]);
      }
      const std::vector<double> moves = eliminate(inverse, row);
      for (int64_t at = 0; at < row * kCols; ++at)
        targets[at / kCols][at % kCols] += moves[at / kCols] * (targets[row][at % kCols] - rounded[row][at % kCols]);
    }
    // A target within f32's error of a tie may go either way. A wrong code is up to 0.5 further off.
    EXPECT_LE(worst, 1e-3) << name_of(format);
  }
}

TEST_P(Calibration, FeedbackLowersTheLossInAnyOrderOfImportance) {
  const auto shuffled = [](const Tensor& metric) {
    const int64_t size = metric.rows();
    Tensor result = Tensor::empty(metric.shape(), DType::f32);
    for (int64_t at = 0; at < result.size(); ++at)
      result.data<float>()[at] = metric.row<float>(at / size * 7 % size)[at % size * 7 % size];
    return result;
  };
  const Tensor weights = random_normal({kRows, kCols}, DType::f32, 0);
  const Tensor h = shuffled(rising_metric(kCols, 1));
  const Tensor g = shuffled(rising_metric(kRows, 2));
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const double plain = loss_of(weights, quantize(weights, format, ctx().threads()).dequantize(ctx().threads()), h, g);
    const double by_inputs = loss_of(weights, values_of(round(weights, format, h)), h, g);
    EXPECT_LE(by_inputs, 0.6 * plain) << name_of(format);
    EXPECT_LE(loss_of(weights, values_of(round(weights, format, h, g)), h, g), 0.8 * by_inputs) << name_of(format);
  }
}

TEST_P(Calibration, WithoutCorrelationsItIsNoWorseThanPlainRoundingAndKeepsZeros) {
  const Tensor weights = random_normal({kRows, kCols}, DType::f32, 0);
  std::fill_n(weights.row<float>(3), kCols, 0.0F);
  const Tensor identity = Tensor::zeros({kCols, kCols}, DType::f32);
  for (int64_t j = 0; j < kCols; ++j) identity.row<float>(j)[j] = 1;
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const Tensor rounded = values_of(round(weights, format, identity));
    const Quantized plain = quantize_rows(weights, format, format == Format::nvfp4 ? kGlobalScale : 1, ctx().threads());
    // It tries every scale that plain rounding does, and sums in f32.
    EXPECT_LE(loss_of(weights, rounded, identity, {}), plain.squared_error * (1 + 1e-6)) << name_of(format);
    EXPECT_EQ(rounded.slice_rows(3, 4).floats(), std::vector<float>(kCols));
  }
}

HB_TEST_ON_EVERY_BACKEND(Calibration);

TEST(PausedRun, StopsAtEachLayerTakesOtherWeightsAndPassesOnAFailure) {
  const Context ctx;
  const nn::Linear own;
  const nn::Linear other;
  std::vector<const nn::Linear*> chosen;
  jobs::PausedRun run(ctx, [&](const nn::Probe& probe) -> Tensor {
    for (const char* stage : {"first", "second"}) chosen.push_back(&probe.choose(own, {}, stage));
    fail("the pass failed");
  });
  EXPECT_EQ(run.stop().stage, "first");
  run.resume({.linear = &other});
  EXPECT_EQ(run.stop().stage, "second");
  EXPECT_TRUE(fails_with([&] { run.resume({}); }, {"the pass failed"}));
  EXPECT_EQ(chosen, (std::vector{&other, &own}));
}

TEST(PausedRun, UnwindsAPassThatIsLeftHalfway) {
  const Context ctx;
  std::weak_ptr<int> watched;
  bool has_gone_on = false;
  {
    const jobs::PausedRun run(ctx, [&](const nn::Probe& probe) {
      const auto held = std::make_shared<int>();
      watched = held;
      const nn::Linear layer;
      probe.choose(layer, {});
      has_gone_on = true;
      return Tensor();
    });
    EXPECT_FALSE(watched.expired());
  }
  EXPECT_TRUE(watched.expired() && !has_gone_on);
}

}  // namespace
}  // namespace halfbyte::test
