#include "runtime/language/drafter.h"

#include "support/support.h"

namespace halfbyte::runtime {
namespace {

using Ids = std::vector<int32_t>;

const DraftCosts kFixedCosts = [] {
  DraftCosts costs(Device::gpu());
  costs.observe({}, 1);
  return costs;
}();

TEST(Drafter, CopiesWhatFollowedTheLongestMatchAndGoesOnAroundALoop) {
  const auto drafts = [](const Ids& text) { return Drafter(4, kMostDrafts).propose(text, false, kFixedCosts).ids; };
  EXPECT_EQ(drafts({1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3}), (Ids{4, 5, 6, 7}));
  EXPECT_EQ(drafts({2, 3, 4, 0, 2, 3, 5, 6, 7, 8, 2, 3}), (Ids{5, 6, 7, 8})) << "of equals, the latest";
  EXPECT_EQ(drafts({7, 1, 2, 3, 1, 2}), (Ids{3, 1, 2, 3}));
  EXPECT_EQ(drafts({1, 2, 3, 2}), Ids{});
  EXPECT_EQ(drafts({1}), Ids{});
}

TEST(Drafter, LooksUpManyInACopiedPassageAndSoonNoneInNoise) {
  const auto drafted = [](int64_t vocabulary, bool copies) {
    const Tensor noise = test::random_indices(600, vocabulary);
    Ids text(noise.data<int32_t>(), noise.data<int32_t>() + 600);
    if (copies) std::copy_n(text.begin(), 300, text.begin() + 300);
    Drafter drafter({}, kMostDrafts);
    int64_t total = 0;
    for (size_t length = 300; length < 600; ++length) {
      const Drafts drafts = drafter.propose(std::span(text).first(length), false, kFixedCosts);
      if (length >= 400) total += std::ssize(drafts.ids);
    }
    return total;
  };
  EXPECT_EQ(drafted(1000, true), 200 * kMostDrafts);
  EXPECT_LE(drafted(20, false), 30) << "two thirds of these have a match, which is right once in 20";
}

TEST(Drafter, KeepsAHeadThatIsRightAndOnlyTriesOneThatIsNot) {
  const auto drafted = [](bool is_right) {
    Drafter drafter({}, 3);
    Ids text;
    int64_t total = 0;
    for (int32_t step = 0; step < 400; ++step) {
      text.push_back(step);
      const Drafts drafts = drafter.propose(text, true, kFixedCosts);
      drafter.learn(drafts, is_right ? std::ssize(drafts.ids) : 0);
      if (step >= 100) total += std::ssize(drafts.ids);
    }
    return total;
  };
  EXPECT_EQ(drafted(true), 300 * 3);
  EXPECT_GE(drafted(false), 1);
  EXPECT_LE(drafted(false), 45) << "which costs 2% of the time";
}

TEST(Drafter, GainsWhereDraftsAreCheapAndLosesLittleWhereTheyAreDear) {
  const auto speedup = [](double cost) {
    DraftCosts costs(Device::gpu());
    Drafter drafter({}, 3);
    const Tensor luck = test::random_indices(300, 10);
    Ids text;
    double tokens = 0, time = 0;
    for (int32_t step = 0; step < 100; ++step) {
      text.push_back(step);
      const Drafts drafts = drafter.propose(text, true, costs);
      int64_t accepted = 0;
      while (accepted < std::ssize(drafts.ids) && luck.data<int32_t>()[3L * step + accepted] < 7) ++accepted;
      drafter.learn(drafts, accepted);
      const double steps = 1 + cost * static_cast<double>(drafts.ids.size());
      costs.observe(drafts, 0.002 * steps);
      tokens += static_cast<double>(1 + accepted);
      time += steps;
    }
    return tokens / time;
  };
  // With seven of ten accepted, always taking three would give (1 + 0.7 + 0.49 + 0.34) / (1 + 3 cost): 2.0 and 0.68.
  // A hundred steps of such luck vary by a twentieth.
  EXPECT_GE(speedup(0.09), 1.8);
  EXPECT_GE(speedup(0.9), 0.95);
}

}  // namespace
}  // namespace halfbyte::runtime
