#include "ops/linear.h"

#include <cmath>

#include "core/error.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

constexpr Recipe kRecipes[] = {Recipe::wide,       Recipe::int8_block, Recipe::int8_hadamard,
                               Recipe::e4m3_token, Recipe::nvfp4,      Recipe::mxfp4};

// Both sides get the same quantised values, so in f32 only the order of the additions differs. In bf16 that moves
// a few results by one step of 2^-8. Hopper sums E4M3 products in runs of 512 with 14 bits, which moves more.
double tolerance(DType dtype, Recipe recipe = Recipe::wide) {
  if (dtype == DType::f32) return 1e-5;
  return recipe == Recipe::e4m3_token ? 2e-3 : 5e-4;
}

class LinearOp : public BackendTest {
 protected:
  Prepared input(int64_t rows, int64_t cols, DType dtype, Recipe recipe, float mean = 0) {
    return ops::prepare(reference(), RowSource::plain(random_normal({rows, cols}, dtype, 1, mean)), {recipe});
  }
  Tensor run(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}) {
    return ops::linear(ctx(), move_to(x, device()), w.to(device()), move_to(epilogue, device())).to(Device::cpu());
  }
  double error(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}) {
    return relative_error(run(x, w, epilogue), ops::linear(reference(), x, w, epilogue));
  }
};

TEST_P(LinearOp, MatchesReferenceAtRaggedSizesInEveryRecipe) {
  const Shape sizes[] = {{1, 136, 576}, {7, 33, 96}, {16, 64, 1056}, {29, 40, 32}, {70, 127, 160}, {131, 264, 288}};
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    for (const Shape& size : sizes) {
      const QuantMatrix w = random_matrix(format, size[1], size[2]);
      for (const DType dtype : {DType::f32, DType::bf16}) {
        for (const Recipe recipe : kRecipes) {
          EXPECT_LE(error(input(size[0], size[2], dtype, recipe), w), tolerance(dtype, recipe))
              << cat(name_of(format), " ", size, " ", name_of(dtype), " ", name_of(recipe));
        }
      }
    }
  }
}

TEST_P(LinearOp, TakesAnOddNumberOfNvfp4Blocks) {
  for (const int64_t cols : {16, 48, 208}) {
    const QuantMatrix w = random_matrix(Format::nvfp4, 72, cols);
    for (const int64_t rows : {3, 140}) {
      for (const Recipe recipe :
           {Recipe::wide, Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4}) {
        EXPECT_LE(error(input(rows, cols, DType::bf16, recipe), w), tolerance(DType::bf16, recipe))
            << cat(rows, "x", cols, " ", name_of(recipe));
      }
    }
  }
}

TEST_P(LinearOp, RunsEightBitAndDenseWeights) {
  for (const Format format : {Format::fp8, Format::mxfp8, Format::int8, Format::dense}) {
    const QuantMatrix w = random_matrix(format, 72, 160);
    for (const int64_t rows : {1, 3, 37}) {
      EXPECT_LE(error(input(rows, 160, DType::f32, Recipe::wide), w), 1e-5) << name_of(format) << rows;
      // Tensor cores take bf16 weights, and a code times an f32 block scale is rounded to get there: 2^-9 each.
      EXPECT_LE(error(input(rows, 160, DType::bf16, Recipe::wide), w), format == Format::fp8 ? 4e-3 : 5e-4)
          << name_of(format) << rows;
    }
  }
}

TEST_P(LinearOp, DenseWeightsMayHaveAnyWidthAndType) {
  for (const DType stored : {DType::f32, DType::f16, DType::bf16}) {
    for (const int64_t cols : {1, 8, 21, 96}) {
      const QuantMatrix w = QuantMatrix::dense(random_normal({19, cols}, stored));
      for (const int64_t rows : {2, 70}) EXPECT_LE(error(input(rows, cols, DType::f32, Recipe::wide), w), 1e-5) << cols;
    }
  }
}

// Row r has scale byte r and all 16 codes; x picks one column at a time, so each output is one weight.
TEST_P(LinearOp, DecodesEveryCodeUnderEveryScaleByte) {
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const bool is_nvfp4 = format == Format::nvfp4;
    Fp4Rows stored{format, Tensor::empty({256, 16}, DType::u8), Tensor::empty({256, is_nvfp4 ? 2 : 1}, DType::u8),
                   Tensor::from(std::vector<float>(256, 1))};
    std::vector<double> scales(256);
    for (int row = 0; row < 256; ++row) {
      // NaN bytes are refused on loading, and 6 * 2^126 is beyond f32.
      const int byte = (is_nvfp4 ? row % 128 == 127 : row > 252) ? 0 : row;
      const int exponent = byte / 8 % 16;
      const double e4m3 = exponent == 0 ? std::ldexp(byte % 8, -9) : std::ldexp(8 + byte % 8, exponent - 10);
      scales[row] = is_nvfp4 ? (byte < 128 ? e4m3 : -e4m3) : std::ldexp(1, byte - 127);
      std::fill_n(stored.block_scales.row<uint8_t>(row), stored.block_scales.cols(), byte);
      for (int j = 0; j < 16; ++j) stored.codes.row<uint8_t>(row)[j] = 2 * j % 16 | (2 * j + 1) % 16 << 4;
    }
    const QuantMatrix w = QuantMatrix::pack(stored, reference().threads());
    for (const int64_t rows : {1, 16, 160}) {
      const Tensor x = Tensor::zeros({rows, 32}, DType::f32);
      for (int64_t m = 0; m < rows; ++m) x.row<float>(m)[(m + 3) % 32] = 1;
      for (const DType dtype : {DType::f32, DType::bf16}) {
        const std::vector<float> y = run(ops::prepare(reference(), RowSource::plain(x.to(dtype))), w).floats();
        constexpr double kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
        int wrong = 0;
        for (int64_t i = 0; i < rows * 256; ++i) {
          const int64_t code = (i / 256 + 3) % 16;
          wrong += y[i] == (code < 8 ? 1 : -1) * kValues[code % 8] * scales[i % 256] ? 0 : 1;
        }
        EXPECT_EQ(wrong, 0) << cat(name_of(format), " ", rows, " rows ", name_of(dtype));
      }
    }
  }
}

TEST_P(LinearOp, EightBitSumsHoldWhenBothOperandsHaveAMean) {
  Fp4Rows positive = random_matrix(Format::nvfp4, 16, 14336).unpack(reference().threads());
  for (int64_t i = 0; i < positive.codes.size(); ++i) positive.codes.data<uint8_t>()[i] &= 0x77;
  const QuantMatrix w = QuantMatrix::pack(positive, reference().threads());
  for (const Recipe recipe : {Recipe::int8_hadamard, Recipe::e4m3_token}) {
    // A sum kept in the tensor core's short accumulator would lose over 10% here.
    EXPECT_LE(error(input(130, 14336, DType::bf16, recipe, 1), w), 5e-3) << name_of(recipe);
  }
}

TEST_P(LinearOp, AddsBiasAndBranchBeforeRounding) {
  const QuantMatrix w = random_matrix(Format::nvfp4, 136, 96);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Recipe recipe : {Recipe::wide, Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token}) {
      for (const auto& [rows, rank] : {std::pair{5, 4}, std::pair{133, 8}, std::pair{133, 72}}) {
        const Epilogue epilogue{random_normal({136}), random_normal({rows, rank}, dtype),
                                random_normal({136, rank}, dtype)};
        EXPECT_LE(error(input(rows, 96, dtype, recipe), w, epilogue), tolerance(dtype, recipe))
            << cat(rows, " rows, rank ", rank, " ", name_of(dtype), " ", name_of(recipe));
      }
    }
  }
}

TEST_P(LinearOp, EpiloguesGiveTheBitsOfSeparateOperations) {
  for (const Shape& size : {Shape{3, 128, 96}, Shape{20, 80, 64}, Shape{300, 656, 160}, Shape{131, 22, 32}}) {
    const QuantMatrix w = random_matrix(Format::nvfp4, size[1], size[2]).to(device());
    for (const Recipe recipe :
         {Recipe::wide, Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4}) {
      const Prepared x = move_to(input(size[0], size[2], DType::bf16, recipe), device());
      const Tensor y = ops::linear(ctx(), x, w);
      EXPECT_TRUE(same_bits(ops::linear(ctx(), x, w, {.swiglu = true}), ops::materialize(ctx(), RowSource::swiglu(y))))
          << cat(size, " ", name_of(recipe));
      const Residual residual{random_normal(y.shape(), DType::bf16).to(device()),
                              random_normal({3, size[1]}, DType::bf16, 2).to(device()),
                              random_indices(size[0], 3).to(device())};
      const Tensor ungated = ops::add_residual(ctx(), {residual.base}, y);
      EXPECT_TRUE(same_bits(ops::linear(ctx(), x, w, {.residual = {residual.base}}), ungated))
          << cat(size, " ", name_of(recipe));
      const Tensor gated = ops::add_residual(ctx(), residual, y);
      ops::linear(ctx(), x, w, {.residual = residual}, residual.base);
      EXPECT_TRUE(same_bits(residual.base, gated)) << cat(size, " ", name_of(recipe));
    }
  }
}

TEST_P(LinearOp, ReadsAndWritesColumnSlicesAndLeavesTheRestAlone) {
  const QuantMatrix w = random_matrix(Format::nvfp4, 40, 64);
  for (const int64_t rows : {2, 135}) {
    for (const int64_t offset : {3, 8}) {
      for (const DType out_dtype : {DType::bf16, DType::f32}) {
        const Tensor x = random_normal({rows, 80}, DType::bf16);
        const Tensor expected = random_normal({rows, 56}, out_dtype);
        const Tensor out = expected.clone().to(device());
        const auto into = [&](Context& context, const Tensor& target) {
          const Tensor slice = x.to(context.device()).slice_cols(offset, offset + 64);
          ops::linear(context, ops::prepare(context, RowSource::plain(slice)), w.to(context.device()), {},
                      target.slice_cols(offset, offset + 40));
        };
        into(ctx(), out);
        into(reference(), expected);
        EXPECT_LE(relative_error(out, expected), tolerance(out_dtype)) << cat(rows, " rows at ", offset);
      }
    }
  }
}

// Rows for each of Hopper's tiles, and widths that leave tiles whole, cut them evenly, and cut them unevenly.
TEST_P(LinearOp, PartitionedProductsMatchInEitherOrder) {
  if (!device().is_gpu()) GTEST_SKIP() << "the sizes are chosen to fill a GPU";
  for (const Shape& size : {Shape{1, 40000, 320}, Shape{13, 1090, 4160}, Shape{29, 19000, 768}, Shape{30, 1400, 3104},
                            Shape{61, 2056, 2048}, Shape{130, 1410, 3072}, Shape{250, 4200, 1024},
                            Shape{700, 354, 2304}, Shape{400, 23000, 192}}) {
    const QuantMatrix w = random_matrix(size[0] % 4 == 1 ? Format::nvfp4 : Format::mxfp4, size[1], size[2]);
    const Tensor copies = random_normal({3 * size[0], size[2]}, DType::bf16);
    const Epilogue epilogue{.bias = random_normal({size[1]}),
                            .residual = {random_normal({size[0], size[1]}, DType::bf16)}};
    for (const Recipe recipe : {Recipe::wide, Recipe::e4m3_token}) {
      const auto product = [&](Context& context, bool any_order) {
        const Device place = context.device();
        Prepared x =
            ops::prepare(context, RowSource::plain(copies.to(place)), {.recipe = recipe, .any_order = any_order});
        x.rows = size[0];
        x.partitions = {3, {size[1] % 8 == 0 ? 256 : 288, 320, size[1]}};
        return ops::linear(context, x, w.to(place), move_to(epilogue, place)).to(Device::cpu());
      };
      const Tensor y = product(ctx(), true);
      EXPECT_LE(relative_error(y, product(reference(), false)), tolerance(DType::bf16, recipe))
          << cat(size, name_of(recipe));
      EXPECT_TRUE(same_bits(y, product(ctx(), false))) << cat(size, name_of(recipe));
    }
  }
}

// On Hopper the blocks that share a tile wait for each other, also while other launches hold most of the GPU.
TEST_P(LinearOp, ProductsOnSeveralStreamsFinishWithTheSameBits) {
  if (!device().is_gpu()) GTEST_SKIP() << "only a GPU has streams";
  constexpr int kStreams = 4;
  const QuantMatrix w = random_matrix(Format::mxfp4, 2560, 8192).to(device());
  const Prepared x = move_to(input(8, 8192, DType::bf16, Recipe::e4m3_token), device());
  const Tensor alone = ops::linear(ctx(), x, w).to(Device::cpu());
  std::vector<std::unique_ptr<Context>> contexts;
  std::vector<std::function<void()>> graphs;
  std::vector<Tensor> results;
  for (int i = 0; i < kStreams; ++i) {
    Context& context = *contexts.emplace_back(std::make_unique<Context>(options()));
    const Tensor out = results.emplace_back(Tensor::empty(alone.shape(), DType::bf16, device()));
    graphs.push_back(context.record([&context, &x, &w, out] {
      for (int repeat = 0; repeat < 20; ++repeat) ops::linear(context, x, w, {}, out);
    }));
  }
  for (int i = 0; i < 5 * kStreams; ++i) graphs[i % kStreams]();
  for (const Tensor& result : results) EXPECT_TRUE(same_bits(result.to(Device::cpu()), alone));
}

// With one-hot rows each result is one weight, so nothing may differ.
TEST_P(LinearOp, E4m3WeightsAreExactForEveryCodeAndScale) {
  constexpr int64_t kCols = 64;
  const Tensor x = Tensor::zeros({kCols, kCols}, DType::f32);
  for (int64_t k = 0; k < kCols; ++k) x.row<float>(k)[k] = 448;
  const Prepared rows = ops::prepare(reference(), RowSource::plain(x.to(DType::bf16)), {Recipe::e4m3_token});
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    Fp4Rows stored = random_matrix(format, 254, kCols).unpack(reference().threads());
    for (int64_t n = 0; n < stored.codes.rows(); ++n) {
      auto* scales = stored.block_scales.row<uint8_t>(n);
      scales[0] = format == Format::nvfp4 ? n % 127 + n / 127 * 128 : 110 + n % 30;
      scales[1] = format == Format::nvfp4 ? n * 7 % 127 : 110 + n / 9;
      stored.global_scales.data<float>()[n] = 1;
    }
    EXPECT_EQ(error(rows, QuantMatrix::pack(stored, reference().threads())), 0) << name_of(format);
  }
}

// Enough tiles that every multiprocessor takes several, and enough depth that every pipeline wraps around.
TEST_P(LinearOp, LargeProductsMatchOnSampledRows) {
  if (!device().is_gpu()) GTEST_SKIP() << "the size is chosen to fill a GPU";
  for (const Shape& size : {Shape{4500, 2312, 1312}, Shape{16, 4104, 4128}, Shape{1, 1000, 17408}}) {
    const QuantMatrix w = random_matrix(Format::nvfp4, size[1], size[2]);
    const Tensor x = random_normal({size[0], size[2]}, DType::bf16);
    for (const Recipe recipe : {Recipe::wide, Recipe::int8_hadamard, Recipe::e4m3_token}) {
      const Prepared prepared = ops::prepare(reference(), RowSource::plain(x), {recipe});
      const Tensor y = run(prepared, w);
      EXPECT_TRUE(same_bits(y, run(prepared, w)));
      for (int64_t row = size[0] - 1; row >= 0; row -= 397) {
        const Prepared one = ops::prepare(reference(), RowSource::plain(x.slice_rows(row, row + 1)), {recipe});
        EXPECT_LE(relative_error(y.slice_rows(row, row + 1), ops::linear(reference(), one, w)),
                  tolerance(DType::bf16, recipe))
            << cat(size, " row ", row, " ", name_of(recipe));
      }
    }
  }
}

HB_TEST_ON_EVERY_BACKEND(LinearOp);

TEST(ReferenceLinear, EachRecipeStaysNearTheProductOfDequantisedWeights) {
  Context ctx({.kernels = KernelSet::reference});
  const QuantMatrix w = random_matrix(Format::nvfp4, 48, 576);
  const Tensor x = random_normal({24, 576});
  const Tensor dense = w.dequantize(ctx.threads());
  std::vector<float> exact;
  for (int m = 0; m < 24; ++m) {
    for (int n = 0; n < 48; ++n) {
      double sum = 0;
      for (int k = 0; k < 576; ++k) sum += double{x.row<float>(m)[k]} * dense.row<float>(n)[k];
      exact.push_back(static_cast<float>(sum));
    }
  }
  // Rounding noise on Gaussian values: 0.55% for int8 blocks, 0.75% for each int8 row, 2.7% for each E4M3 operand.
  constexpr double kBounds[] = {1e-6, 0.007, 0.013, 0.04, 0.105, 0.125};
  for (int i = 0; i < 6; ++i) {
    const Tensor y = ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x), {kRecipes[i]}), w);
    EXPECT_LE(relative_error(y, Tensor::from(exact)), kBounds[i]) << name_of(kRecipes[i]);
  }
}

TEST(ReferenceLinear, RefusesAnInputOfAnotherWidth) {
  Context ctx;
  const Prepared x = ops::prepare(ctx, RowSource::plain(random_normal({2, 48})));
  EXPECT_TRUE(fails_with([&] { ops::linear(ctx, x, random_matrix(Format::nvfp4, 8, 64)); }, {"48 columns", "[8, 64]"}));
}

}  // namespace
}  // namespace halfbyte::test
