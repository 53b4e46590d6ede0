#include "kernels/shuffle_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/recipes.h"
#include "kernels/rotations.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using kernels::kShuffleLanes;
using kernels::ShufflePlan;

// What a warp does with a route.
std::vector<float> follow(const ShufflePlan& route, const std::vector<float>& x) {
  std::array<std::array<float, 4>, kShuffleLanes> lanes{};
  for (int i = 0; i < kRotationGroup; ++i)
    lanes[i / 4][i % 4] = x[route.channels[i / 4][0][i % 4]] * route.scales[i / 4][i % 4];
  for (int round = 0; round < kMostRotationRounds; ++round) {
    const auto before = lanes;
    const auto sent = [&](int lane, bool second) {
      return before[lane][((route.moves[lane][round] & ShufflePlan::kSwapSent) != 0) != second ? 3 : 1];
    };
    for (int lane = 0; lane < kShuffleLanes; ++lane) {
      auto& values = lanes[lane];
      if (const uint16_t move = route.moves[lane][round]; round > 0) {
        values[1] = sent(move % kShuffleLanes, false);
        values[3] = sent((move >> ShufflePlan::kSecondLaneShift) % kShuffleLanes, true);
        if ((move & ShufflePlan::kSwapReceived) != 0) std::swap(values[1], values[3]);
      }
      const float* turns = route.turns[round][lane];
      turn_pair(values[0], values[1], turns[0], turns[1]);
      turn_pair(values[2], values[3], turns[2], turns[3]);
    }
  }
  std::vector<float> result(kRotationGroup, NAN);
  for (int i = 0; i < kRotationGroup; ++i) result[route.channels[i / 4][1][i % 4]] = lanes[i / 4][i % 4];
  return result;
}

TEST(Routes, GiveTheRotationForAnyPairsAndRounds) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const int rounds = 1 + trial % kMostRotationRounds;
    const PairRotation rotation{Tensor::empty({rounds, kRotationGroup}, DType::i16),
                                random_normal({rounds, kRotationGroup / 2}, DType::f32, trial),
                                random_normal({kRotationGroup}, DType::f32, trial)};
    const std::vector<float> x = random_normal({kRotationGroup}, DType::f32, 99).floats();
    std::vector<double> expected(x.begin(), x.end());
    for (int i = 0; i < kRotationGroup; ++i) expected[i] *= rotation.channel_scales.data<float>()[i];
    for (int round = 0; round < rounds; ++round) {
      auto* pairs = rotation.pairs.row<int16_t>(round);
      std::iota(pairs, pairs + kRotationGroup, 0);
      // The first trials repeat their pairs, which makes the shortest chains.
      if (trial >= kMostRotationRounds) std::shuffle(pairs, pairs + kRotationGroup, random);
      for (int k = 0; k < kRotationGroup; k += 2) {
        const double angle = rotation.theta.row<float>(round)[k / 2];
        const double first = expected[pairs[k]];
        const double second = expected[pairs[k + 1]];
        expected[pairs[k]] = std::cos(angle) * first + std::sin(angle) * second;
        expected[pairs[k + 1]] = std::cos(angle) * second - std::sin(angle) * first;
      }
    }
    const Rotations packed = kernels::pack_rotations({rotation}, {1}, true);
    EXPECT_LE(relative_error(Tensor::from(follow(*packed.shuffles.data<ShufflePlan>(), x)),
                             Tensor::from(std::vector<float>(expected.begin(), expected.end()))),
              1e-6)
        << "trial " << trial;
  }
}

}  // namespace
}  // namespace halfbyte::test
