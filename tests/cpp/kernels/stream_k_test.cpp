#include "kernels/stream_k.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <vector>

namespace halfbyte::kernels {
namespace {

void expect_exact_cover(const StreamK& plan, int tiles) {
  std::vector<int> visits(static_cast<size_t>(tiles) * plan.windows);
  std::set<int> slots;
  for (int worker = 0; worker < plan.workers; ++worker) {
    StreamK::Walk walk(plan, worker);
    int segments = 0;
    for (StreamK::Segment segment{}; walk.next(plan, segment); ++segments) {
      for (int window = segment.first; window < segment.first + segment.count; ++window) {
        ++visits.at(static_cast<size_t>(segment.tile) * plan.windows + window);
        ASSERT_TRUE(!plan.is_shared(segment.tile) || plan.worker_of(segment.tile, window) == worker);
      }
      if (!plan.is_shared(segment.tile)) continue;
      const int slot = plan.slot(worker, segment.tile);
      ASSERT_TRUE(segments < 2 && slot < 2 * plan.workers && slots.insert(slot).second);
    }
    ASSERT_GT(segments, 0);
  }
  ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
}

TEST(StreamK, GivesEveryWindowToOneWorkerAndEverySharedSegmentItsOwnSlot) {
  std::map<bool, int> plans_by_sharing;
  for (const int workers : {1, 7, 66}) {
    for (const int tiles : {1, 2, 5, 7, 20, 48, 66, 67, 131, 200}) {
      for (const int windows : {1, 2, 6, 68}) {
        for (const double exchange : {0.0, 3000.0}) {
          const StreamK plan = plan_stream_k(tiles, windows, workers, {1500, 5, exchange}).plan;
          ASSERT_LE(plan.workers, workers);
          ASSERT_LE(plan.sharers, StreamK::kMostSharersOfTile * (tiles - plan.whole_tiles));
          expect_exact_cover(plan, tiles);
          ++plans_by_sharing[plan.sharers > 0];
        }
      }
    }
  }
  EXPECT_EQ(plans_by_sharing.size(), 2U);
}

}  // namespace
}  // namespace halfbyte::kernels
