#include "ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "nn/expert_linear.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/support.h"

namespace halfbyte {
namespace {

using test::random_matrix;
using test::random_normal;
using test::relative_error;

class Experts : public test::BackendTest {
 protected:
  /// Expert 0 gets about half of the pairs, and the last none.
  static Tensor lopsided_choices(int64_t rows, int64_t count, int64_t experts) {
    const Tensor chosen = test::random_indices(rows * count, 2 * (experts - 1), 3);
    for (int64_t i = 0; i < chosen.size(); ++i) {
      if (chosen.data<int32_t>()[i] >= experts - 1) chosen.data<int32_t>()[i] = 0;
    }
    return chosen.reshape({rows, count});
  }

  struct Case {
    Format format;
    Recipe recipe;
    DType dtype;
    int64_t rows, experts, outputs, inputs;
  };

  static QuantMatrix matrix_of(const Case& c, int64_t expert, int64_t part) {
    return random_matrix(c.format, c.outputs, c.inputs, 2 * expert + part);
  }

  /// Two matrices for each expert, and three choices for each row.
  static Tensor run(const Case& c, int64_t slots) { return run(c, slots, c.recipe); }
  static Tensor run(const Case& c, int64_t slots, Recipe asked) {
    Options how = options();
    how.precision = asked == Recipe::wide    ? Precision::w4a16
                    : asked >= Recipe::nvfp4 ? Precision::w4a4
                                             : Precision::w4a8;
    if (how.precision == Precision::w4a8) how.eight_bit_recipe = asked;
    Context ctx(how);
    const int64_t slot_bytes = nn::ExpertSlot::bytes_for(matrix_of(c, 0, 0).bytes());
    const nn::ExpertLinear layer(
        ctx,
        {.experts = c.experts,
         .parts = 2,
         .rows = c.outputs,
         .cols = c.inputs,
         .format = c.format,
         .matrix_bytes = matrix_of(c, 0, 0).bytes(),
         .read = [&](Context&, int64_t expert, int64_t part) { return matrix_of(c, expert, part); }},
        slots > 0 ? std::make_shared<nn::ExpertCache>(ctx, slots, slot_bytes) : nullptr);
    EXPECT_EQ(layer.recipe(), c.recipe);
    const Routing routing{lopsided_choices(c.rows, 3, c.experts).to(device()), {}};
    const Tensor x = random_normal({c.rows, c.inputs}, c.dtype).to(device());
    const Tensor first = ctx.download(layer(ctx, x, layer.dispatch(ctx, routing)));
    EXPECT_TRUE(test::same_bits(ctx.download(layer(ctx, x, layer.dispatch(ctx, routing))), first));
    return first;
  }

  /// Every row through every expert by the plain linear layer, and then each pair's row of that.
  Tensor expected(const Case& c) {
    const Tensor chosen = lopsided_choices(c.rows, 3, c.experts);
    const Prepared x =
        ops::prepare(reference(), RowSource::plain(random_normal({c.rows, c.inputs}, c.dtype)), {c.recipe});
    const Tensor out = Tensor::empty({chosen.size(), 2 * c.outputs}, DType::f32);
    for (int64_t index = 0; index < 2 * c.experts; ++index) {
      const int64_t part = index % 2;
      const Tensor y = Tensor::empty({c.rows, c.outputs}, DType::f32);
      ops::linear(reference(), x, matrix_of(c, index / 2, part), {}, y);
      for (int64_t pair = 0; pair < chosen.size(); ++pair) {
        if (chosen.data<int32_t>()[pair] != index / 2) continue;
        std::copy_n(y.row<float>(pair / 3), c.outputs, out.row<float>(pair) + part * c.outputs);
      }
    }
    return out;
  }

  void expect_match(const Case& c) {
    // The same quantised values on both sides: f32 differs in the order of its sums, bf16 in one rounding of 0.17%.
    EXPECT_LE(relative_error(run(c, 0), expected(c)), c.dtype == DType::f32 ? 2e-6 : 2.2e-3)
        << name_of(c.format) << ", " << name_of(c.recipe) << ", " << name_of(c.dtype) << ", " << c.rows << " rows, "
        << c.experts << " experts of " << c.outputs << " x " << c.inputs;
  }
};

TEST_P(Experts, EachPairMeetsItsOwnExpertInEveryRecipe) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Format format : {Format::nvfp4, Format::mxfp4}) {
      const Recipe fp4 = format == Format::nvfp4 ? Recipe::nvfp4 : Recipe::mxfp4;
      for (const Recipe recipe : {Recipe::wide, Recipe::int8_block, Recipe::e4m3_token, fp4}) {
        for (const int64_t rows : {1, 50}) expect_match({format, recipe, dtype, rows, 4, 40, 96});
      }
    }
  }
}

TEST_P(Experts, SizesNeedNotFillATileOrAStage) {
  // With 9 rows, an expert has more pairs than the kernel for few of them takes at once.
  for (const int64_t rows : {1, 9, 47}) {
    expect_match({Format::nvfp4, Recipe::wide, DType::bf16, rows, 7, 7, 16});
    expect_match({Format::nvfp4, Recipe::wide, DType::bf16, rows, 7, 33, 1104});
    expect_match({Format::mxfp4, Recipe::wide, DType::bf16, rows, 7, 290, 160});
  }
}

// Expert 0 has several pieces, the others pieces of every width, and there are more tiles than a GPU takes at once.
TEST_P(Experts, TakeAPromptsPairs) {
  expect_match({Format::nvfp4, Recipe::wide, DType::bf16, 330, 7, 264, 208});
  expect_match({Format::mxfp4, Recipe::wide, DType::bf16, 150, 7, 72, 736});
  expect_match({Format::nvfp4, Recipe::wide, DType::bf16, 70, 40, 2824, 32});
}

TEST_P(Experts, NeedNotBeFp4) {
  for (const Format format : {Format::fp8, Format::mxfp8, Format::dense})
    expect_match({format, Recipe::wide, DType::f32, 5, 3, 24, 128});
  expect_match({Format::dense, Recipe::wide, DType::f32, 5, 3, 11, 27});
}

TEST_P(Experts, ThoseThatAreNotFp4LeaveTheirInputUnroundedInEveryRecipe) {
  for (const Format format : {Format::fp8, Format::mxfp8, Format::int8, Format::dense}) {
    const Case c{format, Recipe::wide, DType::f32, 5, 3, 24, 128};
    for (const Recipe asked : {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4})
      EXPECT_TRUE(test::same_bits(run(c, 0, asked), run(c, 0))) << name_of(format) << ", " << name_of(asked);
  }
}

TEST_P(Experts, StreamThroughACacheOfAnySizeWithTheSameBits) {
  for (const int64_t rows : {2, 60}) {
    for (const Recipe recipe : {Recipe::wide, Recipe::nvfp4}) {
      const Case c{Format::nvfp4, recipe, DType::bf16, rows, 6, 64, 128};
      const Tensor resident = run(c, 0);
      for (const int64_t slots : {2, 5, 12}) EXPECT_TRUE(test::same_bits(run(c, slots), resident)) << slots << " slots";
    }
  }
}

double score(float logit) { return std::sqrt(std::log1p(std::exp(static_cast<double>(logit)))); }

TEST_P(Experts, TheBiasChoosesButDoesNotWeigh) {
  constexpr int64_t kCount = 6;
  for (const int64_t experts : {6, 33, 384}) {
    const Tensor logits = random_normal({5, experts}, DType::f32, 1, 1);
    logits.data<float>()[2] = 90;
    const Tensor bias = random_normal({experts}, DType::f32, 2);
    const Routing routing = ops::route(ctx(), logits.to(device()), {kCount, 2.5, bias.to(device())});
    const Tensor chosen = ctx().download(routing.experts);
    const Tensor weights = ctx().download(routing.weights);
    for (int64_t row = 0; row < logits.rows(); ++row) {
      const auto score_of = [&](int32_t expert) { return score(logits.row<float>(row)[expert]); };
      std::vector<int32_t> order(experts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, std::greater<>(),
                        [&](int32_t expert) { return score_of(expert) + bias.data<float>()[expert]; });
      double sum = 0;
      for (int64_t i = 0; i < kCount; ++i) sum += score_of(order[i]);
      for (int64_t i = 0; i < kCount; ++i) {
        EXPECT_EQ(chosen.row<int32_t>(row)[i], order[i]);
        EXPECT_NEAR(weights.row<float>(row)[i], 2.5 * score_of(order[i]) / sum, 1e-6);
      }
    }
  }
}

TEST_P(Experts, TiesAndNanStillChooseDifferentExperts) {
  for (const float logit : {1.0F, NAN}) {
    const Tensor logits = Tensor::from(std::vector(70, logit), {1, 70}).to(device());
    const Routing routing = ops::route(ctx(), logits, {3, 1, Tensor::zeros({70}, DType::f32).to(device())});
    EXPECT_EQ(ctx().download(routing.experts).floats(), (std::vector<float>{0, 1, 2}));
    EXPECT_EQ(std::isnan(ctx().download(routing.weights).floats()[0]), std::isnan(logit));
  }
}

TEST_P(Experts, ATableChoosesByTokenAndTheScoresWeigh) {
  const Tensor logits = random_normal({2, 4});
  const Tensor table = Tensor::from(std::vector<int32_t>{0, 1, 3, 2, 1, 3}, {3, 2});
  const Routing routing = ops::route(ctx(), logits.to(device()), {.count = 2, .table = table.to(device())},
                                     Tensor::from(std::vector<int32_t>{2, 1}).to(device()));
  EXPECT_EQ(ctx().download(routing.experts).floats(), (std::vector<float>{1, 3, 3, 2}));
  const auto* second = logits.row<float>(1);
  EXPECT_NEAR(ctx().download(routing.weights).floats()[2], score(second[3]) / (score(second[3]) + score(second[2])),
              1e-6);
}

TEST_P(Experts, TheGateIsClampedFromAboveAlone) {
  for (const int64_t width : {37, 1100}) {
    const Tensor x = random_normal({3, 2 * width});
    std::vector<float> wanted;
    for (int64_t i = 0; i < 3 * width; ++i) {
      const float* row = x.row<float>(i / width) + i % width;
      const double gate = std::min(row[0], 0.5F);
      wanted.push_back(static_cast<float>(gate / (1 + std::exp(-gate)) * std::clamp(row[width], -0.5F, 0.5F)));
    }
    EXPECT_LE(relative_error(ctx().download(ops::clamped_swiglu(ctx(), x.to(device()), {0.5F})), Tensor::from(wanted)),
              5e-7);
  }
}

TEST_P(Experts, GptOssAlternatesGatesAndValuesAndAddsOne) {
  for (const int64_t width : {37, 1104}) {
    const Tensor x = random_normal({3, 2 * width});
    std::vector<float> wanted;
    for (int64_t i = 0; i < 3 * width; ++i) {
      const double gate = std::min(x.data<float>()[2 * i], 0.5F);
      const double value = std::clamp(x.data<float>()[2 * i + 1], -0.5F, 0.5F);
      wanted.push_back(static_cast<float>(gate / (1 + std::exp(-1.702 * gate)) * (value + 1)));
    }
    const Tensor y = ops::clamped_swiglu(ctx(), x.to(device()), {0.5F, 1.702F, 1, true});
    EXPECT_LE(relative_error(ctx().download(y), Tensor::from(wanted)), 5e-7);
  }
}

TEST_P(Experts, ASoftmaxTakesLogitsWhoseExponentialsOverflowOrVanish) {
  const Tensor logits = Tensor::from(std::vector<float>{498, 500, -900, 499, -400, -300, 0, -200}, {2, 4});
  for (const bool renormalizes : {true, false}) {
    const Routing routing =
        ops::route(ctx(), logits.to(device()), {.count = 2, .scoring = Scoring::softmax, .renormalizes = renormalizes});
    EXPECT_EQ(ctx().download(routing.experts).floats(), (std::vector<float>{1, 3, 2, 3}));
    const float sum = 1 + std::exp(-1.0F) + (renormalizes ? 0 : std::exp(-2.0F));
    const std::vector<float> wanted{1 / sum, std::exp(-1.0F) / sum, 1, 0};
    EXPECT_LE(relative_error(ctx().download(routing.weights), Tensor::from(wanted)), 5e-7);
  }
}

TEST_P(Experts, TheSharedExpertHasWeightOne) {
  for (const int64_t width : {37, 1100}) {
    const Tensor outputs = random_normal({6, width}, DType::bf16);
    const Tensor shared = random_normal({2, width}, DType::bf16, 1);
    const Tensor weights = random_normal({2, 3}, DType::f32, 2);
    std::vector<float> wanted = shared.floats();
    const std::vector<float> values = outputs.floats();
    for (int64_t i = 0; i < outputs.size(); ++i)
      wanted[i / width / 3 * width + i % width] += weights.data<float>()[i / width] * values[i];
    const Tensor sum =
        ops::combine_experts(ctx(), outputs.to(device()), {{}, weights.to(device())}, shared.to(device()));
    EXPECT_LE(relative_error(ctx().download(sum), Tensor::from(wanted)), 2.2e-3);  // one rounding
  }
}

HB_TEST_ON_EVERY_BACKEND(Experts);

}  // namespace
}  // namespace halfbyte
