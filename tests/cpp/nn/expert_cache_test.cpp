#include "nn/expert_cache.h"

#include "core/error.h"
#include "support/support.h"

namespace halfbyte {
namespace {

using Indices = std::vector<int64_t>;
using enum nn::ExpertCache::Use;

class ExpertCache : public ::testing::Test {
 protected:
  /// The indices that had to be read. Each matrix is one value, its own index.
  Indices fetch(const Indices& indices, nn::ExpertCache::Use use) {
    Indices read;
    cache.fetch(0, indices, use, [&](const std::vector<nn::ExpertRequest>& requests) {
      std::vector<QuantMatrix> matrices;
      for (auto [index, slot] : requests) {
        read.push_back(index);
        matrices.push_back(
            slot.hold(ctx, QuantMatrix::dense(Tensor::from(std::vector{static_cast<float>(index)}, {1, 1}))));
      }
      return matrices;
    });
    for (const int64_t index : indices) EXPECT_EQ(*cache.at(index).codes.data<float>(), index);
    return read;
  }

  Context ctx{{.threads = 1}};
  nn::ExpertCache cache{ctx, 4, nn::ExpertSlot::bytes_for(8)};
};

TEST_F(ExpertCache, AStepDropsTheMatrixThatWasUsedLongestAgoButNoneThatItNeeds) {
  EXPECT_EQ(fetch({0, 1, 2, 3}, step), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(fetch({4, 0}, step), Indices{4});
  EXPECT_EQ(fetch({0, 1, 3, 4}, step), Indices{1});
  EXPECT_FALSE(cache.holds(2));
}

TEST_F(ExpertCache, SweepsThroughMoreThanFitsFindMostOfItAgain) {
  for (int64_t index = 0; index < 8; ++index) EXPECT_EQ(fetch({index}, sweep), Indices{index});
  for (int64_t index = 0; index < 8; ++index) EXPECT_EQ(fetch({index}, sweep).empty(), index >= 1 && index <= 3);
}

TEST_F(ExpertCache, AFailedReadLeavesNeitherTheOldMatricesNorTheNew) {
  fetch({0, 1, 2, 3}, step);
  EXPECT_THROW(cache.fetch(0, {4, 5}, step, [](const auto&) -> std::vector<QuantMatrix> { fail("unreadable"); }),
               Error);
  EXPECT_EQ(fetch({0, 2, 3, 4}, step), (Indices{0, 4}));
}

}  // namespace
}  // namespace halfbyte
