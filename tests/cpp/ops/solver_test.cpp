#include "ops/solver.h"

#include <cmath>

#include "support/support.h"

namespace halfbyte::test {
namespace {

class SolverOp : public BackendTest {};

TEST_P(SolverOp, MultipliesSlicesOfLargerMatrices) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t rows : {1, 37}) {
      const Tensor all = random_normal({70, 600}, dtype);
      const Tensor values = all.to(DType::f32);
      std::vector<float> expected;
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < 67; ++j) {
          double sum = 0;
          for (int64_t k = 0; k < 544; ++k) sum += double{values.row<float>(i)[k]} * values.row<float>(3 + j)[8 + k];
          expected.push_back(static_cast<float>(sum));
        }
      }
      const Tensor there = all.to(device());
      const Tensor actual = ops::multiply(ctx(), there.slice_rows(0, rows).slice_cols(0, 544),
                                          there.slice_rows(3, 70).slice_cols(8, 552));
      // Only the order of 544 f32 additions differs.
      EXPECT_LE(relative_error(ctx().download(actual), Tensor::from(expected)), 1e-5) << rows;
    }
  }
}

TEST_P(SolverOp, GathersScalesAndAddsFromALowerTriangle) {
  const Tensor x = random_normal({9, 9});
  const std::vector<int32_t> rows{8, -1, 0, 3, 3};
  const Tensor cols = random_indices(1100, 9);
  const Tensor scales = random_normal({5}, DType::f32, 1);
  const Tensor base = random_normal({5, 1100}, DType::bf16, 2);
  for (const bool is_symmetric : {false, true}) {
    std::vector<float> expected = base.floats();
    for (size_t at = 0; at < expected.size(); ++at) {
      int32_t row = rows[at / 1100];
      int32_t col = cols.data<int32_t>()[at % 1100];
      if (row < 0) continue;
      if (is_symmetric && col > row) std::swap(row, col);
      expected[at] -= 2 * scales.data<float>()[at / 1100] * x.row<float>(row)[col];
    }
    const Tensor actual = ops::gather(ctx(), {x.to(device()), Tensor::from(rows).to(device()), cols.to(device()),
                                              scales.to(device()), -2, base.to(device()), is_symmetric});
    // A GPU may fuse the product and the sum.
    EXPECT_LE(relative_error(ctx().download(actual), Tensor::from(expected)), 1e-7) << is_symmetric;
  }
}

TEST_P(SolverOp, RowNormsAreTheSquaresAndTheLargestMagnitudeAndKeepNan) {
  const Tensor x = Tensor::zeros({3, 301}, DType::f32);
  x.row<float>(0)[7] = 3;
  x.row<float>(0)[300] = -4;
  x.row<float>(2)[200] = NAN;
  const std::vector<float> norms = ctx().download(ops::row_norms(ctx(), x.to(DType::bf16).to(device()))).floats();
  EXPECT_EQ(std::vector(norms.begin(), norms.begin() + 4), (std::vector<float>{25, 4, 0, 0}));
  EXPECT_TRUE(std::isnan(norms[4]) && std::isnan(norms[5]));
}

TEST(NearestE2m1, AgreesWithTheCodecOnEveryTieAndBetween) {
  for (int step = -128; step <= 128; ++step) {
    const float value = static_cast<float>(step) / 16;
    EXPECT_EQ(nearest_e2m1(value), decode_e2m1(encode_e2m1(value))) << value;
    EXPECT_EQ(nearest_e2m1(FourFloats{} + value)[3], nearest_e2m1(value)) << value;
  }
}

HB_TEST_ON_EVERY_BACKEND(SolverOp);

}  // namespace
}  // namespace halfbyte::test
