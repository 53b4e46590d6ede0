#include "ops/prepare.h"

#include <cmath>

#include "core/error.h"
#include "kernels/reference/reference.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

constexpr Recipe kQuantised[] = {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4,
                                 Recipe::mxfp4};

bool same_bits(const Prepared& a, const Prepared& b) {
  return test::same_bits(a.values, b.values) && test::same_bits(a.block_scales, b.block_scales) &&
         test::same_bits(a.row_scales, b.row_scales);
}

std::vector<RowSource> producers(int64_t rows, int64_t cols, DType dtype, Device device) {
  const Tensor x = random_normal({rows, cols}, dtype).to(device);
  const Tensor gain = random_normal({cols}, DType::f32, 1, 1).to(device);
  const Tensor table = random_normal({3, 2 * cols}, dtype, 2).to(device);
  const Modulation modulation{table.slice_cols(0, cols), table.slice_cols(cols, 2 * cols),
                              random_indices(rows, 3).to(device)};
  return {RowSource::norm(x, gain, 1e-2F), RowSource::norm(x, gain, 1e-5F, modulation),
          RowSource::swiglu(random_normal({rows, 2 * cols}, dtype, 3).to(device))};
}

class PrepareOp : public BackendTest {};

TEST_P(PrepareOp, QuantisersGiveTheCodesAndScalesOfTheReference) {
  for (const int64_t cols : {32, 48, 576, 17408, 33024}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor x = random_normal({4, cols}, dtype);
      copy(Tensor::zeros({1, cols}, dtype), x.slice_rows(1, 2));
      for (const Recipe recipe : kQuantised) {
        if (recipe == Recipe::mxfp4 && cols % 32 != 0) continue;
        const Prepared actual = ops::prepare(ctx(), RowSource::plain(x.to(device())), {recipe});
        EXPECT_TRUE(same_bits(actual, ops::prepare(reference(), RowSource::plain(x), {recipe})))
            << cat(cols, " ", name_of(dtype), " ", name_of(recipe));
      }
    }
  }
}

TEST_P(PrepareOp, CoarsenessIsTheRowScaleOverTheMeanSize) {
  for (const int64_t cols : {256, 5376, 33024}) {
    const Tensor x = random_normal({3, cols});
    copy(Tensor::zeros({1, cols}, DType::f32), x.slice_rows(2, 3));
    x.row<float>(1)[cols - 1] = 1000;
    const RowSource rows = RowSource::norm(x.to(device()), random_normal({cols}, DType::f32, 1, 4).to(device()), 1e-5F);
    const Prepared rated = ops::prepare(ctx(), rows, {.recipe = Recipe::int8_hadamard, .rates_rows = true});
    EXPECT_TRUE(same_bits(rated, ops::prepare(ctx(), rows, {Recipe::int8_hadamard})));
    const std::vector<float> values = ctx().download(ops::materialize(ctx(), rows)).floats();
    const std::vector<float> scales = ctx().download(rated.row_scales).floats();
    const std::vector<float> found = ctx().download(rated.coarseness).floats();
    for (int64_t row = 0; row < 2; ++row) {
      double mean = 0;
      for (int64_t k = 0; k < cols; ++k) mean += std::abs(values[row * cols + k]) / static_cast<double>(cols);
      EXPECT_NEAR(found[row] * mean / scales[row], 1, 1e-4) << cols;
    }
    EXPECT_EQ(found[2], 0);
  }
}

TEST_P(PrepareOp, AppliesChannelScalesAndAStoredGlobalScale) {
  const Tensor x = random_normal({5, 96}, DType::bf16);
  const Tensor scales = random_normal({96});
  for (const Recipe recipe : {Recipe::wide, Recipe::nvfp4}) {
    // The stored scale is small enough to clip.
    const Prepared actual =
        ops::prepare(ctx(), RowSource::plain(x.to(device())), {recipe, scales.to(device()), 5e-4F, true});
    EXPECT_TRUE(same_bits(actual, ops::prepare(reference(), RowSource::plain(x), {recipe, scales, 5e-4F})));
    EXPECT_TRUE(test::same_bits(actual.source, x));
  }
}

TEST_P(PrepareOp, ProducersMatchTheReference) {
  for (const int64_t cols : {5, 40, 576, 17408, 33024}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const std::vector<RowSource> actual = producers(6, cols, dtype, device());
      const std::vector<RowSource> expected = producers(6, cols, dtype, Device::cpu());
      for (size_t i = 0; i < actual.size(); ++i) {
        // A sum or an exponential may differ in its last bits; in bf16 that rarely moves a rounding.
        EXPECT_LE(relative_error(ops::materialize(ctx(), actual[i]), ops::materialize(reference(), expected[i])),
                  dtype == DType::f32 ? 2e-6 : 3e-4)
            << cat(cols, " ", name_of(dtype), " producer ", i);
      }
    }
  }
}

TEST_P(PrepareOp, FusedProducersGiveTheBitsOfTwoPasses) {
  for (const int64_t cols : {96, 1376, 33024}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const RowSource& source : producers(3, cols, dtype, device())) {
        const Tensor rows = ops::materialize(ctx(), source);
        for (const Recipe recipe : kQuantised) {
          const Prepared fused = ops::prepare(ctx(), source, {.recipe = recipe, .keep_source = true});
          EXPECT_TRUE(same_bits(fused, ops::prepare(ctx(), RowSource::plain(rows), {recipe})))
              << cat(cols, " ", name_of(dtype), " ", name_of(recipe));
          EXPECT_TRUE(test::same_bits(fused.source, rows));
        }
      }
    }
  }
}

TEST_P(PrepareOp, QuantisingDoesNotHideANan) {
  const Tensor x = random_normal({1, 64});
  x.data<float>()[37] = NAN;
  for (const Recipe recipe : kQuantised) {
    const Prepared prepared = move_to(ops::prepare(ctx(), RowSource::plain(x.to(device())), {recipe}), Device::cpu());
    const kernels::reference::ScaledRow row = kernels::reference::input_row(prepared, 0);
    EXPECT_TRUE(std::isnan(row.values[37] * row.scale)) << name_of(recipe);
  }
}

TEST_P(PrepareOp, AnAllZeroInputGivesZerosInW4a4) {
  const Tensor x = Tensor::zeros({2, 32}, DType::f32);
  const Prepared prepared = ops::prepare(ctx(), RowSource::plain(x.to(device())), {Recipe::nvfp4});
  EXPECT_EQ(prepared.values.floats(), std::vector<float>(32, 0));
  EXPECT_EQ(prepared.row_scales.floats(), std::vector<float>(2, 0));
}

HB_TEST_ON_EVERY_BACKEND(PrepareOp);

TEST(ReferencePrepare, ProducersFollowTheirFormulas) {
  Context ctx({.kernels = KernelSet::reference});
  const Tensor x = Tensor::from(std::vector<float>{3, -4}, {1, 2});
  const Modulation modulation{Tensor::from(std::vector<float>{9, 9, 1, -0.5}, {2, 2}),
                              Tensor::from(std::vector<float>{9, 9, 0.25, 1}, {2, 2}),
                              Tensor::from(std::vector<int32_t>{1})};
  // mean(x^2) + eps = 16, so the norm is (0.75, -1) before its gain.
  const RowSource norm = RowSource::norm(x, Tensor::from(std::vector<float>{2, 3}), 3.5F, modulation);
  EXPECT_EQ(ops::materialize(ctx, norm).floats(), (std::vector<float>{3.25, -0.5}));
  EXPECT_NEAR(ops::materialize(ctx, RowSource::swiglu(x)).floats()[0], -12 / (1 + std::exp(-3.0)), 2e-6);
}

}  // namespace
}  // namespace halfbyte::test
