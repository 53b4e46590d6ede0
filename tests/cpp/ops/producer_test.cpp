// The four producers that feed a rotated layer.
#include "core/error.h"
#include "nn/fusion.h"
#include "ops/prepare.h"
#include "support/rotations.h"

namespace halfbyte::test {
namespace {

using Kind = RowSource::Kind;

constexpr Kind kKinds[] = {Kind::add_norm, Kind::swiglu, Kind::gate, Kind::gated_norm};
constexpr float kEps = 1e-3F;

/// Its operands are column slices of wider tensors, as in a model.
RowSource make_source(Kind kind, int64_t rows, int64_t cols, int64_t head_dim, DType dtype, Device device) {
  const Tensor both = random_normal({rows, 2 * cols}, dtype).to(device);
  const Tensor x = both.slice_cols(0, cols);
  const Tensor other = both.slice_cols(cols, 2 * cols);
  const Tensor gain = random_normal({kind == Kind::add_norm ? cols : head_dim}, DType::f32, 1, 1).to(device);
  if (kind == Kind::swiglu) return RowSource::swiglu(both);
  if (kind == Kind::gate) return RowSource::gate(x, other);
  if (kind == Kind::gated_norm) return RowSource::gated_norm(x, other, gain, kEps);
  return RowSource::add_norm(x, other, gain, kEps, Tensor::zeros({rows, cols}, dtype, device));
}

/// The two operands side by side.
std::pair<std::vector<double>, std::vector<double>> operands(const RowSource& source) {
  if (source.kind != Kind::swiglu) return {doubles(source.x), doubles(source.other)};
  return {doubles(source.x.slice_cols(source.cols(), 2 * source.cols())),
          doubles(source.x.slice_cols(0, source.cols()))};
}

/// With no rounding at all.
Tensor formula(const RowSource& source) {
  auto [x, other] = operands(source);
  const std::vector<double> gain = source.gain ? doubles(source.gain) : std::vector<double>{1};
  std::vector<float> result(x.size());
  for (size_t begin = 0; begin < x.size(); begin += gain.size()) {
    double squares = 0;
    for (size_t k = begin; k < begin + gain.size(); ++k) {
      if (source.kind == Kind::add_norm) x[k] += other[k];
      squares += x[k] * x[k];
    }
    const double inverse = source.gain ? 1 / std::sqrt(squares / static_cast<double>(gain.size()) + kEps) : 1;
    for (size_t k = begin; k < begin + gain.size(); ++k) {
      const double sigmoid = 1 / (1 + std::exp(-other[k]));
      const double gate = source.kind == Kind::add_norm ? 1 : source.kind == Kind::gate ? sigmoid : other[k] * sigmoid;
      result[k] = static_cast<float>(x[k] * inverse * gain[k - begin] * gate);
    }
  }
  return Tensor::from(result, {source.rows(), source.cols()});
}

Tensor rounded_sum(const RowSource& source) {
  std::vector<float> sum = source.x.floats();
  const std::vector<float> residual = source.other.floats();
  for (size_t k = 0; k < sum.size(); ++k) sum[k] += residual[k];
  return Tensor::from(sum, source.x.shape()).to(source.x.dtype());
}

class ProducerOp : public BackendTest {};

TEST_P(ProducerOp, FollowsItsFormula) {
  for (const auto& [cols, head_dim] : {std::pair{15, 5}, {120, 40}, {6144, 128}, {17408, 256}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const Kind kind : kKinds) {
        const RowSource source = make_source(kind, 3, cols, head_dim, dtype, device());
        const Tensor rows = ops::materialize(ctx(), source);
        const std::string which = cat(cols, " ", name_of(dtype), " kind ", static_cast<int>(kind));
        // A norm rounds once, and so must match the rounded formula; the gates round twice, by up to 2^-9 each.
        const double bound = dtype == DType::f32 ? 2e-6 : kind == Kind::add_norm ? 3e-4 : 5e-3;
        EXPECT_LE(relative_error(rows, formula(source).to(dtype)), bound) << which;
        if (kind == Kind::add_norm) {
          EXPECT_TRUE(same_bits(source.sum, rounded_sum(source))) << which;
        }
      }
    }
  }
}

TEST_P(ProducerOp, FusedWithRotationsGivesTheBitsOfThePlainPathOnItsOwnRows) {
  for (const Precision precision : {Precision::w4a8, Precision::w4a16}) {
    Options chosen = options();
    chosen.precision = precision;
    Context context(chosen);
    for (const Shape& shape : {Shape{1, 5120}, {3, 17408}, {19, 384}, {150, 256}}) {
      std::vector<LinearWeights> parts{rotated_layer(32, shape[1], 1)};
      if (shape[1] < 6000) parts.push_back(rotated_layer(8, shape[1], 2));
      nn::Linear layer(context, parts);
      layer.move_to(device());
      for (const Kind kind : kKinds) {
        const RowSource source = make_source(kind, shape[0], shape[1], 128, DType::bf16, device());
        const nn::LayerOutput fused = layer.keeping_input(context, source);
        const Tensor y = context.download(fused.y);
        const std::string which = cat(name_of(precision), " ", shape, " kind ", static_cast<int>(kind));
        if (kind == Kind::add_norm) {
          EXPECT_TRUE(same_bits(source.sum, rounded_sum(source))) << which;
        }
        EXPECT_TRUE(same_bits(y, context.download(layer(context, RowSource::plain(fused.input))))) << which;
        EXPECT_TRUE(same_bits(y, context.download(layer(context, source)))) << which;
        EXPECT_TRUE(same_bits(fused.input, context.download(ops::materialize(context, source)))) << which;
      }
    }
  }
}

TEST_P(ProducerOp, FusedWithAnyQuantiserGivesTheBitsOfTwoPasses) {
  for (const Kind kind : kKinds) {
    const RowSource source = make_source(kind, 3, 96, 24, DType::bf16, device());
    const RowSource rows = RowSource::plain(ops::materialize(ctx(), source));
    for (const Recipe recipe : {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4}) {
      EXPECT_TRUE(same_bits(ops::prepare(ctx(), source, {recipe}).values, ops::prepare(ctx(), rows, {recipe}).values))
          << cat(name_of(recipe), " kind ", static_cast<int>(kind));
    }
  }
}

TEST_P(ProducerOp, RefusesOperandsThatDoNotFit) {
  RowSource source = make_source(Kind::gated_norm, 2, 64, 24, DType::f32, device());
  const auto run = [&] { ops::materialize(ctx(), source); };
  EXPECT_TRUE(fails_with(run, {"whole heads", "24"}));
  source = RowSource::gate(source.x, source.other.slice_rows(0, 1));
  EXPECT_TRUE(fails_with(run, {"gate", "[2, 64]"}));
  source = make_source(Kind::add_norm, 2, 64, 0, DType::f32, device());
  source.sum = source.other;
  EXPECT_TRUE(fails_with(run, {"sum", "residual"}));
}

HB_TEST_ON_EVERY_BACKEND(ProducerOp);

}  // namespace
}  // namespace halfbyte::test
