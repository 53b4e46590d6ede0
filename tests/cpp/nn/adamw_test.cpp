#include "nn/adamw.h"

#include <cmath>

#include "support/support.h"

namespace halfbyte::test {
namespace {

Tensor pair_of(float first, float second) { return Tensor::from(std::vector<float>{first, second}); }

TEST(AdamW, TheRateRisesEvenlyAndFallsAlongACosine) {
  const nn::AdamWSettings settings{.learning_rate = 2, .warmup_steps = 4, .total_steps = 10, .final_fraction = 0.2};
  for (const auto& [done, rate] : {std::pair{0, 0.5}, {3, 2.0}, {4, 2.0}, {6, 1.6}, {7, 1.2}, {10, 0.4}, {99, 0.4}})
    EXPECT_NEAR(nn::learning_rate_at(settings, done), rate, 1e-12) << done;
  EXPECT_EQ(nn::learning_rate_at({.learning_rate = 2}, 1000), 2);
}

TEST(AdamW, TwoClippedStepsFollowTheFormula) {
  const Tensor values = pair_of(1, -2);
  nn::AdamW optimiser({values},
                      {.learning_rate = 0.1, .beta1 = 0.5, .beta2 = 0.75, .weight_decay = 1, .max_gradient_norm = 5});
  // A first step is the rate times the gradient's sign, after the decay.
  EXPECT_EQ(optimiser.step({pair_of(30, -40)}), 50);
  EXPECT_LE(relative_error(values, pair_of(0.8F, -1.7F)), 1e-7);
  // After (3, -4) and (1, 0), m / 0.75 is (5/3, -4/3) and v / 0.4375 is (31/7, 48/7).
  optimiser.step({pair_of(1, 0)});
  EXPECT_NEAR(values.floats()[0], 0.72 - 0.1 * 5 / 3 / std::sqrt(31.0 / 7), 1e-6);
  EXPECT_NEAR(values.floats()[1], -1.53 + 0.1 * 4 / 3 / std::sqrt(48.0 / 7), 1e-6);
}

TEST(AdamW, AGradientThatIsNotFiniteChangesNothing) {
  const Tensor values = pair_of(1, -2);
  nn::AdamW optimiser({values}, {});
  EXPECT_TRUE(std::isnan(optimiser.step({pair_of(NAN, 1)})));
  EXPECT_TRUE(same_bits(values, pair_of(1, -2)));
  EXPECT_EQ(optimiser.state().steps, 0);
  EXPECT_TRUE(fails_with([&] { optimiser.step({random_normal({3})}); }, {"gradient 0", "[3]", "[2]"}));
}

TEST(AdamW, ResumesWithTheSameBits) {
  const nn::AdamWSettings settings{.warmup_steps = 3};
  const Tensor values = pair_of(1, -2);
  nn::AdamW optimiser({values}, settings);
  optimiser.step({pair_of(1, 2)});
  const Tensor saved = values.clone();
  nn::AdamW resumed({saved}, settings);
  resumed.restore(optimiser.state());
  for (nn::AdamW* each : {&optimiser, &resumed}) each->step({pair_of(-3, 1)});
  EXPECT_TRUE(same_bits(saved, values));
}

}  // namespace
}  // namespace halfbyte::test
