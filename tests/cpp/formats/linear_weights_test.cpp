#include "formats/linear_weights.h"

#include "nn/linear.h"
#include "ops/elementwise.h"
#include "support/rotations.h"

namespace halfbyte::test {
namespace {

class LayerShares : public ::testing::Test {
 protected:
  Tensor run(const LinearWeights& layer, const Tensor& x) { return nn::Linear(ctx, {layer})(ctx, RowSource::plain(x)); }

  Context ctx{{.kernels = KernelSet::reference, .threads = 1}};
};

TEST_F(LayerShares, TheEffectiveWeightGivesARotatedLayersOutputFromThePlainInput) {
  const LinearWeights layer = rotated_layer(24, 256, 1);
  const Tensor x = random_normal({3, 256});
  const Tensor dense = effective_weight(layer, ctx.threads());
  EXPECT_LE(relative_error(run({QuantMatrix::dense(dense), layer.bias}, x), run(layer, x)), 1e-6);
  WeightRotator(layer.rotation).rotate(dense, ctx.threads());
  EXPECT_LE(relative_error(dense, layer.matrix.dequantize(ctx.threads())), 1e-6);
}

TEST_F(LayerShares, SplitByOutputsEachSectionKeepsItsBits) {
  const LinearWeights layer = rotated_layer(120, 128, 1);
  const Tensor x = random_normal({3, 128});
  const Tensor whole = run(layer, x);
  const Tensor share = run(split_outputs(layer, {2, 4}, ctx.threads(), {20, 100}), x);
  EXPECT_TRUE(same_bits(share.slice_cols(0, 5), whole.slice_cols(10, 15)));
  EXPECT_TRUE(same_bits(share.slice_cols(5, 30), whole.slice_cols(70, 95)));
}

TEST_F(LayerShares, SplitByInputsTheRanksSumToTheWholeWithOneBias) {
  const Tensor x = random_normal({3, 768});
  std::vector<LinearWeights> layers{rotated_layer(40, 768, 1)};
  for (const Format format : {Format::nvfp4, Format::fp8, Format::mxfp8, Format::int8, Format::dense})
    layers.push_back({random_matrix(format, 40, 768), random_normal({40}), random_normal({768})});
  layers[4].matrix.rotation_group = 256;
  for (const LinearWeights& layer : layers) {
    Tensor sum = Tensor::zeros({3, 40}, DType::f32);
    for (int64_t rank = 0; rank < 3; ++rank) {
      const Tensor own = x.slice_cols(256 * rank, 256 * rank + 256);
      sum = ops::add_residual(ctx, {sum}, run(split_inputs(layer, {rank, 3}, ctx.threads()), own));
    }
    EXPECT_LE(relative_error(sum, run(layer, x)), 1e-6) << name_of(layer.matrix.format);
  }
}

TEST_F(LayerShares, RefusesWhatDoesNotDivide) {
  const LinearWeights layer = rotated_layer(40, 384, 1);
  EXPECT_TRUE(fails_with([&] { split_inputs(layer, {0, 2}, ctx.threads()); }, {"384 inputs", "2 ranks", "128"}));
  EXPECT_TRUE(fails_with([&] { split_outputs(layer, {0, 3}, ctx.threads()); }, {"40 outputs", "3 ranks"}));
  EXPECT_TRUE(fails_with([&] { split_outputs(layer, {2, 2}, ctx.threads()); }, {"no rank 2"}));
  EXPECT_TRUE(fails_with([&] { split_outputs(layer, {0, 2}, ctx.threads(), {8, 8}); }, {"[8, 8]", "40"}));
}

}  // namespace
}  // namespace halfbyte::test
