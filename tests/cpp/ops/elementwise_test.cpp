#include "ops/elementwise.h"

#include "support/support.h"

namespace halfbyte::test {
namespace {

class ElementwiseOp : public BackendTest {};

TEST_P(ElementwiseOp, EmbeddingGivesTheDequantisedRowsOfEveryFormat) {
  const Tensor ids = Tensor::from(std::vector<int32_t>{69, 0, 33, 33});
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::fp8, Format::mxfp8, Format::int8, Format::dense}) {
    QuantMatrix table = random_matrix(format, 70, 192);
    table.rotation_group = format == Format::int8 ? 64 : 0;
    const Tensor dense = table.dequantize(reference().threads());
    const Tensor expected = join_rows(
        {dense.slice_rows(69, 70), dense.slice_rows(0, 1), dense.slice_rows(33, 34), dense.slice_rows(33, 34)});
    EXPECT_LE(relative_error(ops::embed(ctx(), ids.to(device()), table.to(device())), expected), 2e-7)
        << name_of(format);
  }
}

TEST_P(ElementwiseOp, CastAndSiluMatchTheReference) {
  const Tensor x = random_normal({9, 37});
  EXPECT_TRUE(same_bits(ops::cast(ctx(), x.to(device()), DType::bf16), x.to(DType::bf16)));
  EXPECT_TRUE(
      same_bits(ops::cast(ctx(), x.to(DType::bf16).to(device()), DType::f32), x.to(DType::bf16).to(DType::f32)));
  EXPECT_LE(relative_error(ops::silu(ctx(), x.to(device())), ops::silu(reference(), x)), 1e-6);
}

TEST_P(ElementwiseOp, RotatingGroupsTwiceRestoresTheRows) {
  const Tensor x = random_normal({3, 2048});
  for (const int64_t group : {4, 16, 256, 1024}) {
    const Tensor once = ops::rotate_groups(ctx(), x.to(device()), group);
    EXPECT_LE(relative_error(once, ops::rotate_groups(reference(), x, group)), 1e-6) << group;
    EXPECT_LE(relative_error(ops::rotate_groups(ctx(), once, group), x), 1e-6) << group;
  }
}

TEST_P(ElementwiseOp, GatedResidualHasTheRoundingsOfTheReference) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t cols : {7, 96}) {
      const Epilogue host{
          .residual = {random_normal({11, cols}, dtype), random_normal({4, cols}, dtype), random_indices(11, 4)}};
      const Tensor y = random_normal({11, cols}, dtype, 1);
      EXPECT_TRUE(same_bits(ops::add_residual(ctx(), move_to(host, device()).residual, y.to(device())),
                            ops::add_residual(reference(), host.residual, y)));
    }
  }
}

TEST_P(ElementwiseOp, ARecordedStepReadsItsInputsAnewEachTime) {
  const Tensor total = Tensor::zeros({1, 2}, DType::f32, device());
  const Tensor term = Tensor::empty({1, 2}, DType::f32, device());
  const auto step =
      ctx().record([&] { ops::add_residual(ctx(), {total}, ops::add_residual(ctx(), {term}, term), total); });
  for (const float value : {1.0F, 10.0F}) {
    ctx().copy(Tensor::from(std::vector<float>{value, -value}), term);
    step();
  }
  EXPECT_EQ(ctx().download(total).floats(), (std::vector<float>{22, -22}));
}

HB_TEST_ON_EVERY_BACKEND(ElementwiseOp);

}  // namespace
}  // namespace halfbyte::test
