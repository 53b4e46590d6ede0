#include "nn/linear.h"

#include "nn/fusion.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class LinearLayer : public BackendTest {
 protected:
  static nn::Linear layer(Context& context, const std::vector<LinearWeights>& parts) {
    nn::Linear made(context, parts);
    made.move_to(context.device());
    return made;
  }

  /// The layer's formula on its dequantised weights.
  Tensor expected(const LinearWeights& part, const Tensor& x) {
    const QuantMatrix dense = QuantMatrix::dense(part.matrix.dequantize(reference().threads()));
    return ops::linear(reference(),
                       ops::prepare(reference(), RowSource::plain(x), {Recipe::wide, part.pre_quant_scale}), dense,
                       {part.bias});
  }
};

TEST_P(LinearLayer, MergedPartsKeepTheirOwnScalesFormatsAndInputTransforms) {
  std::vector<LinearWeights> parts{{random_matrix(Format::nvfp4, 40, 64, 1)},
                                   {random_matrix(Format::nvfp4, 25, 64, 2), random_normal({25})},
                                   {random_matrix(Format::nvfp4, 8, 64, 3), {}, random_normal({64})},
                                   {random_matrix(Format::dense, 7, 64)},
                                   {random_matrix(Format::int8, 16, 64), {}, random_normal({64})}};
  parts.back().matrix.rotation_group = 16;
  const Tensor x = random_normal({5, 64});
  const Tensor y = layer(ctx(), parts)(ctx(), RowSource::plain(x.to(device())));
  int64_t begin = 0;
  for (const LinearWeights& part : parts) {
    EXPECT_LE(relative_error(y.slice_cols(begin, begin + part.matrix.rows), expected(part, x)), 1e-5) << begin;
    begin += part.matrix.rows;
  }
}

TEST_P(LinearLayer, ALayerMarkedFullPrecisionIgnoresThePrecision) {
  Options quantised = options();
  quantised.precision = Precision::w4a4;
  Context context(quantised);
  LinearWeights part{.matrix = random_matrix(Format::nvfp4, 8, 64), .full_precision = true};
  const Tensor x = random_normal({5, 64});
  EXPECT_LE(relative_error(layer(context, {part})(context, RowSource::plain(x.to(device()))), expected(part, x)), 1e-5);
  part.full_precision = false;
  EXPECT_EQ(layer(context, {part}).recipes(), std::vector{Recipe::nvfp4});
}

TEST_P(LinearLayer, ProbingAStageChangesNoBit) {
  Options fast = options();
  fast.dtype = DType::bf16;
  fast.precision = Precision::w4a8;
  fast.eight_bit_recipe = device().is_gpu() ? Recipe::int8_hadamard : Recipe::int8_block;
  Context context(fast);
  const nn::Linear fc1 = layer(context, {{random_matrix(Format::nvfp4, 192, 64)}});
  const nn::Linear fc2 = layer(context, {{random_matrix(Format::nvfp4, 64, 96)}});
  const Tensor x = random_normal({150, 64}, DType::bf16).to(device());
  const Tensor gain = random_normal({64}).to(device());
  const auto mlp = [&](const nn::Probe& probe) {
    const RowSource normed = nn::stage(context, probe, "norm", RowSource::norm(x, gain, 1e-5F));
    return nn::add_layer(context, probe, "fc2", {x}, fc2, nn::swiglu(context, probe, fc1, normed));
  };
  nn::Recorder recorder({"mlp.0.norm", "mlp.0.fc1", "mlp.0.activated", "mlp.0.fc2"});
  EXPECT_TRUE(same_bits(mlp({}), mlp(nn::Probe(recorder).scope("mlp", 0))));
  EXPECT_EQ(recorder.result("mlp.0.activated").shape(), (Shape{150, 96}));
}

HB_TEST_ON_EVERY_BACKEND(LinearLayer);

}  // namespace
}  // namespace halfbyte::test
