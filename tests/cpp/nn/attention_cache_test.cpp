#include "nn/attention_cache.h"

#include "core/random.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class PooledCache : public BackendTest {};

// Rooms of thousands, so that a range also moves onto itself in several pieces.
TEST_P(PooledCache, SequencesKeepTheirKeysWhileRoomsComeAndGoWithinTheBudget) {
  constexpr int64_t kSequences = 5, kHeads = 2, kHeadDim = 2, kSlots = 30'000;
  nn::AttentionCache cache({2, kSequences, kHeads, kHeadDim});
  std::vector<nn::Extent> extents(kSequences);
  extents[0].room = kSlots;
  const int64_t budget = cache.bytes_for(ctx(), extents);
  extents[0].room = 0;
  std::vector<Tensor> held(kSequences);
  const auto views = [&](int64_t sequence) {
    const auto first = static_cast<int64_t>(ctx().download(cache.layer(0).first_slots).floats()[sequence]);
    const auto own = [&](const Tensor& all) {
      return all.slice_cols(first * kHeadDim, (first + extents[sequence].length) * kHeadDim);
    };
    return std::array{own(cache.layer(0).keys), own(cache.layer(1).values)};
  };

  const Random random(0);
  for (uint64_t round = 0; round < 80; ++round) {
    const auto sequence = static_cast<int64_t>(random.bits(3 * round) % kSequences);
    int64_t free = kSlots + extents[sequence].room;
    for (const nn::Extent& extent : extents) free -= extent.room;
    const int64_t room = round % 2 == 0 ? std::min(free, extents[sequence].room + 700)
                                        : static_cast<int64_t>(random.bits(3 * round + 1) % (free / 2 + 1));
    extents[sequence] = {std::min(extents[sequence].length, room), room};
    cache.arrange(ctx(), extents, budget);
    ASSERT_LE(cache.bytes(), budget);
    for (int64_t other = 0; other < kSequences; ++other) {
      if (extents[other].length == 0) continue;
      const Tensor expected = held[other].slice_cols(0, extents[other].length * kHeadDim).clone();
      for (const Tensor& view : views(other)) ASSERT_TRUE(same_bits(ctx().download(view), expected)) << round;
    }
    extents[sequence].length = room;
    held[sequence] = random_normal({kHeads, room * kHeadDim}, DType::f32, round);
    for (const Tensor& view : views(sequence)) copy(held[sequence], view);
  }
}

HB_TEST_ON_EVERY_BACKEND(PooledCache);

}  // namespace
}  // namespace halfbyte::test
