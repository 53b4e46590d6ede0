#include "core/error.h"
#include "kernels/reference/reference.h"
#include "kernels/rotations.h"
#include "nn/adapter.h"
#include "nn/fusion.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/rotations.h"

namespace halfbyte::test {
namespace {

std::vector<PairRotation> draw_rotations(int count, int64_t rounds, int64_t cols) {
  std::vector<PairRotation> rotations(count);
  for (int p = 0; p < count; ++p) rotations[p] = draw_rotation(Random(p + cols), rounds, cols);
  return rotations;
}

/// Each partition has 32 outputs.
InputForm form_on(Device device, Recipe recipe, const std::vector<PairRotation>& rotations) {
  std::vector<int64_t> ends{32, 64, 96, 128};
  ends.resize(rotations.size());
  InputForm form{.recipe = recipe, .rotations = kernels::pack_rotations(rotations, ends, device.is_gpu())};
  for (Tensor* table : kernels::tensors_of(form.rotations)) *table = table->to(device);
  return form;
}

Tensor decoded(const Prepared& on_device) {
  const Prepared x = move_to(on_device, Device::cpu());
  std::vector<float> values;
  for (int64_t row = 0; row < x.rows; ++row) {
    const kernels::reference::ScaledRow scaled = kernels::reference::input_row(x, row);
    for (int64_t k = 0; k < x.cols; ++k) values.push_back(scaled.values[k] * scaled.scale);
  }
  return Tensor::from(values, {x.rows, x.cols});
}

class RotationOp : public BackendTest {};

TEST_P(RotationOp, FollowsTheFormulaForEveryNumberOfRounds) {
  for (int rounds = 1; rounds <= kMostRotationRounds; ++rounds) {
    const int64_t cols = int64_t{128} * (1 + rounds % 3 * 2);
    const std::vector<PairRotation> rotations = draw_rotations(1 + rounds % 4, rounds, cols);
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor wide = random_normal({5 * rounds - 4, cols + 8}, dtype);
      const Tensor x = wide.to(device()).slice_cols(8, cols + 8);
      const Prepared v = ops::prepare(ctx(), RowSource::plain(x), form_on(device(), Recipe::wide, rotations));
      for (int p = 0; p < std::ssize(rotations); ++p) {
        // Two f32 roundings a round; in bf16, one rounding of 2^-9 at the end.
        EXPECT_LE(relative_error(v.copy(p).values, rotated_in_f64(x, rotations[p])), dtype == DType::f32 ? 4e-7 : 2e-3)
            << cat(rounds, " rounds, ", name_of(dtype), ", partition ", p);
      }
    }
  }
}

TEST_P(RotationOp, E4m3CodesAreThoseOfTheReferenceAtRealWidths) {
  for (const Shape& shape : {Shape{1, 5120}, {5, 17408}, {70, 384}, {300, 640}, {2, 33024}}) {
    const std::vector<PairRotation> rotations = draw_rotations(shape[1] > 6000 ? 1 : 3, 8, shape[1]);
    const Tensor x = random_normal(shape, DType::bf16);
    if (shape[0] > 1) copy(Tensor::zeros({1, shape[1]}, DType::bf16), x.slice_rows(1, 2));
    const Prepared actual =
        ops::prepare(ctx(), RowSource::plain(x.to(device())), form_on(device(), Recipe::e4m3_token, rotations));
    const Prepared expected =
        ops::prepare(reference(), RowSource::plain(x), form_on(Device::cpu(), Recipe::e4m3_token, rotations));
    EXPECT_LE(relative_error(actual.row_scales, expected.row_scales), 4e-7) << cat(shape);
    for (int p = 0; p < std::ssize(rotations); ++p) {
      // The last bit of a rotated value moves a code in 10^5 by a step of 10%; one in 5120 gives 1.4e-3.
      EXPECT_LE(relative_error(decoded(actual.copy(p)), decoded(expected.copy(p))), 3e-3) << cat(shape, " ", p);
    }
  }
}

TEST_P(RotationOp, OtherRecipesQuantiseEachRotatedCopy) {
  const std::vector<PairRotation> rotations = draw_rotations(2, 3, 256);
  const RowSource x = RowSource::plain(random_normal({3, 256}, DType::bf16).to(device()));
  const Prepared v = ops::prepare(ctx(), x, form_on(device(), Recipe::wide, rotations));
  for (const Recipe recipe : {Recipe::int8_block, Recipe::int8_hadamard, Recipe::nvfp4, Recipe::mxfp4}) {
    const Prepared both = ops::prepare(ctx(), x, form_on(device(), recipe, rotations));
    for (const int p : {0, 1}) {
      const Prepared alone = ops::prepare(ctx(), RowSource::plain(v.copy(p).values), {recipe});
      EXPECT_TRUE(same_bits(decoded(both.copy(p)), decoded(alone))) << name_of(recipe);
    }
  }
}

TEST_P(RotationOp, RefusesAnInputWithTheWrongPartitions) {
  const InputForm form = form_on(device(), Recipe::e4m3_token, draw_rotations(2, 1, 128));
  Prepared x = ops::prepare(ctx(), RowSource::plain(random_normal({3, 128}).to(device())), form);
  const auto multiply = [&](int64_t rows) {
    ops::linear(ctx(), x, random_matrix(Format::mxfp4, rows, 128).to(device()));
  };
  EXPECT_TRUE(fails_with([&] { multiply(96); }, {"partitions that end at [32, 64]", "96 rows"}));
  x.partitions.ends[0] = 40;
  EXPECT_TRUE(fails_with([&] { multiply(64); }, {"[40, 64]", "multiples of 32"}));
  x.partitions = {3, {32, 64, 96}};
  EXPECT_TRUE(fails_with([&] { multiply(96); }, {"holds 6 rows", "3 partition(s)"}));
  const RowSource wider = RowSource::plain(random_normal({3, 256}).to(device()));
  EXPECT_TRUE(fails_with([&] { ops::prepare(ctx(), wider, form); }, {"rotations", "[2, 256]"}));
}

HB_TEST_ON_EVERY_BACKEND(RotationOp);

class RotationLayer : public BackendTest {
 protected:
  static Options in(Precision precision, DType dtype = DType::bf16) {
    Options chosen = options();
    chosen.precision = precision;
    chosen.dtype = dtype;
    return chosen;
  }

  static nn::Linear layer(Context& context, const std::vector<LinearWeights>& parts) {
    nn::Linear made(context, parts);
    made.move_to(context.device());
    return made;
  }

  static Tensor one_by_one(Context& context, const std::vector<LinearWeights>& parts, const Tensor& x) {
    int64_t outputs = 0;
    for (const LinearWeights& part : parts) outputs += part.matrix.rows;
    Tensor y = Tensor::empty({x.rows(), outputs}, x.dtype());
    int64_t begin = 0;
    for (const LinearWeights& part : parts) {
      const Tensor own = context.download(layer(context, {part})(context, RowSource::plain(x)));
      copy(own, y.slice_cols(begin, begin + own.cols()));
      begin += own.cols();
    }
    return y;
  }
};

TEST_P(RotationLayer, MultipliesTheRotatedInputByTheStoredWeights) {
  const LinearWeights part = rotated_layer(40, 384, 1);
  const Tensor x = random_normal({9, 384});
  const Tensor expected =
      ops::linear(reference(), ops::prepare(reference(), RowSource::plain(rotated_in_f64(x, part.rotation))),
                  part.matrix, {part.bias});
  EXPECT_LE(relative_error(layer(ctx(), {part})(ctx(), RowSource::plain(x.to(device()))), expected), 1e-5);
}

TEST_P(RotationLayer, OneProductEqualsALoopOverPartitions) {
  const std::vector<std::vector<int64_t>> splits{{256, 128, 72}, {64, 32, 96, 8}, {40, 64}, {32, 32, 32, 32, 32}};
  for (const Precision precision : {Precision::w4a8, Precision::w4a16}) {
    Context context(in(precision));
    for (const std::vector<int64_t>& split : splits) {
      std::vector<LinearWeights> parts;
      parts.reserve(split.size());
      for (const int64_t rows : split) parts.push_back(rotated_layer(rows, 256, parts.size()));
      const nn::Linear merged = layer(context, parts);
      EXPECT_EQ(merged.distinct_rotations(), std::ssize(split));
      for (const int64_t rows : {1, 5, 40, 200}) {
        const Tensor x = random_normal({rows, 256}, DType::bf16).to(device());
        // The codes are equal; only the order of the sums may differ, which rarely moves a bf16 rounding.
        EXPECT_LE(relative_error(context.download(merged(context, RowSource::plain(x))), one_by_one(context, parts, x)),
                  1e-3)
            << cat(name_of(precision), " ", split, " ", rows, " rows");
      }
    }
  }
}

TEST_P(RotationLayer, EpiloguesOfAMergedLayerGiveTheBitsOfSeparateSteps) {
  Context context(in(Precision::w4a8));
  const nn::Linear merged = layer(context, {rotated_layer(256, 256, 1), rotated_layer(256, 256, 2)});
  for (const int64_t rows : {1, 8, 150}) {
    const RowSource x = RowSource::plain(random_normal({rows, 256}, DType::bf16).to(device()));
    const Tensor y = merged(context, x);
    EXPECT_TRUE(same_bits(context.download(ops::materialize(context, merged.swiglu(context, x))),
                          context.download(ops::materialize(context, RowSource::swiglu(y)))));
    const Residual residual{random_normal({rows, 512}, DType::bf16).to(device())};
    EXPECT_TRUE(same_bits(context.download(merged.add_to(context, residual, x)),
                          context.download(ops::add_residual(context, residual, y))));
  }
}

TEST_P(RotationLayer, OnlyWhollyEqualNeighboursCollapse) {
  Context context(in(Precision::w4a8));
  const Tensor x = random_normal({3, 128}, DType::bf16).to(device());
  const LinearWeights first = rotated_layer(40, 128, 1);
  const PairRotation other = draw_rotation(Random(9), 8, 128);
  for (Tensor PairRotation::*member : std::vector<Tensor PairRotation::*>{
           nullptr, &PairRotation::pairs, &PairRotation::theta, &PairRotation::channel_scales}) {
    LinearWeights second = rotated_layer(24, 128, 2);
    second.rotation = draw_rotation(Random(1), 8, 128);
    if (member != nullptr) second.rotation.*member = other.*member;
    const std::vector<LinearWeights> parts{first, second, {random_matrix(Format::mxfp4, 8, 128)}};
    const nn::Linear merged = layer(context, parts);
    EXPECT_EQ(merged.distinct_rotations(), member == nullptr ? 1 : 2);
    EXPECT_LE(relative_error(context.download(merged(context, RowSource::plain(x))), one_by_one(context, parts, x)),
              1e-3);
  }
}

TEST_P(RotationLayer, TakesE4m3WhateverRecipeOthersTake) {
  Context context(in(Precision::w4a8));
  EXPECT_EQ(layer(context, {rotated_layer(32, 128, 1), {random_matrix(Format::mxfp4, 32, 128)}}).recipes(),
            (std::vector{Recipe::e4m3_token, Recipe::int8_block}));
}

TEST_P(RotationLayer, ABranchReadsTheInputUnrotated) {
  nn::Linear merged = layer(ctx(), {rotated_layer(32, 128, 1), rotated_layer(40, 128, 2)});
  const RowSource x = RowSource::plain(random_normal({5, 128}).to(device()));
  const Tensor base = merged(ctx(), x).to(Device::cpu());
  const nn::LowRank update{random_normal({8, 128}), random_normal({72, 8})};
  nn::Lora branch = nn::join_loras({update}, 72, DType::f32);
  for (Tensor* tensor : nn::tensors_of(branch)) *tensor = tensor->to(device());
  merged.set_lora(branch);
  const auto times = [&](const Tensor& rows, const Tensor& weights) {
    return ops::linear(reference(), ops::prepare(reference(), RowSource::plain(rows)), QuantMatrix::dense(weights));
  };
  const Tensor expected =
      ops::add_residual(reference(), {base}, times(times(x.x.to(Device::cpu()), update.down), update.up));
  EXPECT_LE(relative_error(merged(ctx(), x), expected), 1e-5);
}

HB_TEST_ON_EVERY_BACKEND(RotationLayer);

}  // namespace
}  // namespace halfbyte::test
