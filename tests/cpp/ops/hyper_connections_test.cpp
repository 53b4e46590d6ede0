#include "ops/hyper_connections.h"

#include <cmath>

#include "core/error.h"
#include "support/support.h"

namespace halfbyte {
namespace {

using test::random_normal;
using test::relative_error;
using Values = std::vector<double>;

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

/// The formulas in double, for one row at a time.
struct Formulas {
  int64_t n, width;
  HyperConnection connection;

  Formulas(int streams, int64_t width, bool mixes) : n(streams), width(width) {
    // Few rounds and large constants, so that a miscounted round or a misplaced eps shows.
    const StreamRule rule{streams, 3, 0.05F, 0.01F};
    const int64_t outputs = streams + (mixes ? rule.mixing_size() : 0);
    const auto unit = static_cast<float>(1 / std::sqrt(n * width));
    connection = {rule, QuantMatrix::dense(random_normal({outputs, n * width}, DType::f32, 1)),
                  random_normal({outputs}, DType::f32, 2),
                  Tensor::from(mixes ? std::vector{unit, 0.5F * unit, 2 * unit} : std::vector{unit})};
  }

  Values project(const float* x) const {
    double squares = 0;
    for (int64_t k = 0; k < n * width; ++k) squares += static_cast<double>(x[k]) * x[k];
    Values z(connection.projection.rows);
    for (int64_t i = 0; i < std::ssize(z); ++i) {
      const auto* weights = connection.projection.codes.row<float>(i);
      double sum = 0;
      for (int64_t k = 0; k < n * width; ++k) sum += static_cast<double>(x[k]) * weights[k];
      sum /= std::sqrt(squares / static_cast<double>(n * width) + connection.rule.norm_eps);
      z[i] = sum * connection.scale.data<float>()[std::min<int64_t>(i / n, 2)] + connection.base.data<float>()[i];
    }
    return z;
  }

  Values divided(const Values& m, bool by_rows, double eps) const {
    Values sums(n, eps);
    Values result = m;
    for (int64_t k = 0; k < n * n; ++k) sums[by_rows ? k / n : k % n] += m[k];
    for (int64_t k = 0; k < n * n; ++k) result[k] /= sums[by_rows ? k / n : k % n];
    return result;
  }

  Values sinkhorn(const Values& z) const {
    const double eps = connection.rule.eps;
    Values m(z.begin() + 2 * n, z.end());
    for (double& value : m) value = std::exp(value);
    m = divided(m, true, 0);
    for (double& value : m) value += eps;
    m = divided(m, false, eps);
    for (int round = 1; round < connection.rule.rounds; ++round) m = divided(divided(m, true, eps), false, eps);
    return m;
  }

  void run(const float* x, const float* y, std::vector<float>& collapsed, std::vector<float>& after) const {
    const Values z = project(x);
    for (int64_t col = 0; col < width; ++col) {
      double sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += (sigmoid(z[i]) + connection.rule.eps) * x[i * width + col];
      collapsed.push_back(static_cast<float>(sum));
    }
    if (!connection.mixes()) return;
    const Values m = sinkhorn(z);
    for (int64_t k = 0; k < n * width; ++k) {
      double sum = 2 * sigmoid(z[n + k / width]) * y[k % width];
      for (int64_t i = 0; i < n; ++i) sum += m[i * n + k / width] * x[i * width + k % width];
      after.push_back(static_cast<float>(sum));
    }
  }
};

class HyperConnections : public test::BackendTest {
 protected:
  void expect_match(int64_t rows, int count, int64_t width, DType dtype, bool mixes = true) {
    SCOPED_TRACE(cat(rows, " rows, ", count, " streams of ", width, ", ", name_of(dtype)));
    const Formulas formulas(count, width, mixes);
    const Tensor streams = random_normal({rows, count * width}, dtype, 3);
    const Tensor y = random_normal({rows, width}, dtype, 4);
    const Tensor wide = streams.to(DType::f32);
    const Tensor wide_y = y.to(DType::f32);
    std::vector<float> collapsed;
    std::vector<float> after;
    for (int64_t row = 0; row < rows; ++row)
      formulas.run(wide.row<float>(row), wide_y.row<float>(row), collapsed, after);

    const HyperConnection& host = formulas.connection;
    const HyperConnection connection{host.rule, host.projection.to(device()), host.base.to(device()),
                                     host.scale.to(device())};
    const Tensor before = streams.to(device());
    const auto [x, mixing] = ops::collapse_streams(ctx(), before, connection);
    // The order of f32 sums, or one rounding of 0.17% to bf16.
    const double bound = dtype == DType::f32 ? 2e-6 : 2.2e-3;
    EXPECT_LE(relative_error(ctx().download(x), Tensor::from(collapsed)), bound);
    ASSERT_EQ(static_cast<bool>(mixing), mixes);
    if (!mixes) return;
    const Tensor spread = ops::spread_over_streams(ctx(), before, y.to(device()), mixing);
    EXPECT_LE(relative_error(ctx().download(spread), Tensor::from(after)), bound);
  }
};

TEST_P(HyperConnections, MatchTheFormulas) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_match(1, 4, 7168, dtype);
    expect_match(3, 4, 45, dtype);
    expect_match(270, 4, 72, dtype);
  }
}

TEST_P(HyperConnections, TakeAnyNumberOfStreams) {
  for (const int count : {1, 2, 5, kMostStreams}) expect_match(5, count, 72, DType::f32);
  expect_match(257, 5, 8, DType::f32);
}

TEST_P(HyperConnections, OnlyCollapseBeforeTheHead) {
  for (const int64_t rows : {1, 259}) expect_match(rows, 4, 40, DType::f32, false);
}

HB_TEST_ON_EVERY_BACKEND(HyperConnections);

}  // namespace
}  // namespace halfbyte
