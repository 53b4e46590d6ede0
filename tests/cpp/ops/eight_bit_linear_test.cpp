// GEMMs with INT8, packed integer and FP8 weights.
#include "core/choice.h"
#include "core/error.h"
#include "nn/linear.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "selftest/operands.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using selftest::as_convrot;
using selftest::without_block_scales;

std::vector<QuantMatrix> every_kind(int64_t rows, int64_t cols) {
  std::vector<QuantMatrix> all{without_block_scales(random_matrix(Format::fp8, rows, cols)),
                               random_matrix(Format::fp8, rows, cols), random_matrix(Format::int8, rows, cols)};
  if (cols % 32 == 0) all.push_back(random_matrix(Format::mxfp8, rows, cols));
  for (const Format format : {Format::int8, Format::int6, Format::int4}) {
    if (cols % 256 == 0) all.push_back(as_convrot(random_matrix(format, rows, cols)));
  }
  return all;
}

class EightBitLinear : public BackendTest {
 protected:
  Prepared input(int64_t rows, int64_t cols, DType dtype, Recipe recipe) {
    return ops::prepare(reference(), RowSource::plain(random_normal({rows, cols}, dtype, 1)), {recipe});
  }
  Tensor run(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}) {
    return ops::linear(ctx(), move_to(x, device()), w.to(device()), move_to(epilogue, device())).to(Device::cpu());
  }
};

TEST_P(EightBitLinear, MatchesTheReferenceInEveryRecipeThatAWeightTakes) {
  for (const Shape& size : {Shape{1, 72, 2304}, Shape{9, 33, 48}, Shape{37, 40, 1040}, Shape{131, 264, 512}}) {
    for (const QuantMatrix& w : every_kind(size[1], size[2])) {
      for (const Recipe recipe : {Recipe::wide, Recipe::int8_hadamard, Recipe::e4m3_token}) {
        for (const DType dtype : {DType::f32, DType::bf16}) {
          if (!takes_recipe(w, recipe)) continue;
          const Prepared x = input(size[0], size[2], dtype, recipe);
          const Epilogue epilogue{random_normal({w.rows}), random_normal({x.rows, 8}, dtype),
                                  random_normal({w.rows, 8}, dtype)};
          // As in linear_test.cpp: f32 block scales are rounded into bf16 weights, and Hopper sums E4M3 coarsely.
          const bool rounds_weights = recipe == Recipe::wide && w.format == Format::fp8 && w.block_cols != 0;
          const double in_bf16 = rounds_weights ? 4e-3 : recipe == Recipe::e4m3_token ? 2e-3 : 5e-4;
          EXPECT_LE(relative_error(run(x, w, epilogue), ops::linear(reference(), x, w, epilogue)),
                    dtype == DType::f32 ? 1e-5 : in_bf16)
              << cat(name_of(w.format), " in blocks of ", w.block_cols, ", ", size, " ", name_of(dtype), " ",
                     name_of(recipe));
        }
      }
    }
  }
}

TEST_P(EightBitLinear, TheOrderOfAnE4m3InputChangesNoBit) {
  const QuantMatrix w = without_block_scales(random_matrix(Format::fp8, 72, 1088)).to(device());
  for (const int64_t rows : {1, 13, 37, 131}) {
    const RowSource x = RowSource::plain(random_normal({rows, w.cols}, DType::bf16).to(device()));
    const auto product = [&](bool any_order) {
      return ops::linear(ctx(), ops::prepare(ctx(), x, {.recipe = Recipe::e4m3_token, .any_order = any_order}), w);
    };
    EXPECT_TRUE(same_bits(product(true), product(false))) << rows;
  }
}

TEST_P(EightBitLinear, ALayerStaysNearTheProductOfItsDequantisedWeights) {
  const Tensor x = random_normal({24, 512});
  for (const Recipe recipe : kEightBitRecipes) {
    Options how = options();
    how.precision = Precision::w4a8;
    how.eight_bit_recipe = recipe;
    Context context(how);
    for (const QuantMatrix& w : every_kind(48, 512)) {
      const Tensor dense = w.dequantize(reference().threads());
      std::vector<float> exact;
      for (int64_t i = 0; i < x.rows() * w.rows; ++i) {
        double sum = 0;
        for (int k = 0; k < w.cols; ++k) sum += double{x.row<float>(i / w.rows)[k]} * dense.row<float>(i % w.rows)[k];
        exact.push_back(static_cast<float>(sum));
      }
      nn::Linear layer(context, {{w}});
      layer.move_to(device());
      // Rounding noise on Gaussian values: 0.75% for each int8 row, and 2.7% for an E4M3 operand.
      const Recipe taken = layer.recipes().at(0);
      const double bound = taken == Recipe::wide         ? 1e-5
                           : taken == Recipe::e4m3_token ? 0.03
                           : w.rotation_group != 0       ? 0.0085
                                                         : 0.012;
      EXPECT_LE(relative_error(layer(context, RowSource::plain(x.to(device()))), Tensor::from(exact)), bound)
          << cat(name_of(w.format), " ", name_of(recipe));
      if (w.rotation_group != 0) {
        EXPECT_EQ(taken, recipe == Recipe::e4m3_token ? Recipe::wide : Recipe::int8_hadamard);
      }
    }
  }
}

// 128 * 127 * 14336 needs 28 bits, and two such products overflow a 16-bit sum with any offset.
TEST_P(EightBitLinear, TheLargestCodesAreSummedExactly) {
  constexpr int64_t kCols = 14336;
  const QuantMatrix w = as_convrot(QuantMatrix::eight_bit(Format::int8, Tensor::empty({2, kCols}, DType::i8),
                                                          Tensor::from(std::vector<float>{1, 1})));
  std::fill_n(w.codes.row<int8_t>(0), kCols, -128);
  std::fill_n(w.codes.row<int8_t>(1), kCols, 127);
  const Prepared x = input(2, kCols, DType::f32, Recipe::int8_hadamard);
  std::fill_n(x.values.row<int8_t>(0), kCols, -127);
  std::fill_n(x.values.row<int8_t>(1), kCols, 127);
  std::fill_n(x.row_scales.data<float>(), 2, 1.0F);
  EXPECT_EQ(run(x, w).floats(),
            (std::vector<float>{128 * 127 * kCols, -127 * 127 * kCols, -128 * 127 * kCols, 127 * 127 * kCols}));
}

// With one-hot rows each result is one weight.
TEST_P(EightBitLinear, DecodesEveryByte) {
  for (const DType type : {DType::i8, DType::e4m3}) {
    const Tensor codes = Tensor::empty({16, 16}, type);
    for (int byte = 0; byte < 256; ++byte)
      codes.data<uint8_t>()[byte] = type == DType::e4m3 && byte % 128 == 127 ? 0 : byte;
    const QuantMatrix w = QuantMatrix::eight_bit(type == DType::i8 ? Format::int8 : Format::fp8, codes,
                                                 Tensor::from(std::vector<float>(16, 1)));
    const Tensor x = Tensor::zeros({16, 16}, DType::f32);
    for (int k = 0; k < 16; ++k) x.row<float>(k)[k] = 1;
    const std::vector<float> y = run(ops::prepare(reference(), RowSource::plain(x.to(DType::bf16))), w).floats();
    for (int i = 0; i < 256; ++i) EXPECT_EQ(y[i], w.view().code(i % 16, i / 16)) << name_of(type) << i;
  }
}

TEST_P(EightBitLinear, EpiloguesGiveTheBitsOfSeparateOperations) {
  for (const Shape& size : {Shape{3, 128, 256}, Shape{40, 80, 512}, Shape{300, 656, 768}}) {
    for (const QuantMatrix& host : every_kind(size[1], size[2])) {
      const QuantMatrix w = host.to(device());
      const Prepared x = move_to(input(size[0], size[2], DType::bf16, Recipe::int8_hadamard), device());
      Epilogue epilogue = move_to(Epilogue{random_normal({w.rows}), random_normal({x.rows, 72}, DType::bf16),
                                           random_normal({w.rows, 72}, DType::bf16)},
                                  device());
      const Tensor y = ops::linear(ctx(), x, w, epilogue);
      epilogue.swiglu = true;
      EXPECT_TRUE(same_bits(ops::linear(ctx(), x, w, epilogue), ops::materialize(ctx(), RowSource::swiglu(y))))
          << cat(size, name_of(w.format));
      epilogue.swiglu = false;
      epilogue.residual = {random_normal(y.shape(), DType::bf16).to(device()),
                           random_normal({3, size[1]}, DType::bf16, 2).to(device()),
                           random_indices(size[0], 3).to(device())};
      const Tensor gated = ops::add_residual(ctx(), epilogue.residual, y);
      EXPECT_TRUE(same_bits(ops::linear(ctx(), x, w, epilogue, epilogue.residual.base), gated))
          << cat(size, name_of(w.format));
    }
  }
}

HB_TEST_ON_EVERY_BACKEND(EightBitLinear);

}  // namespace
}  // namespace halfbyte::test
