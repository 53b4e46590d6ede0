#include "nn/weight_store.h"

#include "halfbyte/error.h"
#include "ops/elementwise.h"
#include "support/support.h"

namespace halfbyte::nn {
namespace {

constexpr int64_t kBlocks = 7;

/// Two tensors whose sizes differ by block and are no multiple of the alignment.
struct Pair final : Weights {
  explicit Pair(int64_t index)
      : small(test::random_normal({3, 5}, DType::bf16, index)),
        large(test::random_normal({100 + index, 257}, DType::f32, index)) {}

  std::vector<Tensor*> tensors() override { return {&small, &large}; }

  Tensor small;
  Tensor large;
};

class Store : public test::BackendTest {
 protected:
  WeightStore make(WeightStore::Source source) {
    std::vector<int64_t> bytes;
    for (int64_t index = 0; index < kBlocks; ++index) bytes.push_back((100 + index) * 257 * 4 + 512);
    const auto load = [this](int64_t index) {
      ++loads;
      return std::make_unique<Pair>(index);
    };
    return {ctx(), bytes, load, source};
  }

  /// Borrows the blocks of `order` with no waiting between them, and only then looks at what the device read.
  void expect_reads(WeightStore& store, const std::vector<int64_t>& order) {
    std::vector<std::pair<Tensor, Tensor>> seen;
    for (size_t turn = 0; turn < order.size(); ++turn) {
      const auto& block = dynamic_cast<Pair&>(store.borrow(order[turn], order[(turn + 1) % order.size()]));
      seen.emplace_back(ctx().upload(block.small), ops::cast(ctx(), block.large, DType::bf16));
    }
    ctx().synchronize();
    for (size_t turn = 0; turn < order.size(); ++turn) {
      const Pair expected(order[turn]);
      EXPECT_TRUE(test::same_bits(seen[turn].first, expected.small)) << "turn " << turn;
      EXPECT_TRUE(test::same_bits(seen[turn].second, expected.large.to(DType::bf16))) << "turn " << turn;
    }
  }

  static std::vector<WeightStore::Source> sources() {
    if (device().is_gpu()) return {WeightStore::Source::host_copy};
    return {WeightStore::Source::host_copy, WeightStore::Source::loader};
  }

  int loads = 0;
};

TEST_P(Store, LendsTheRightBytesInAnyOrderAndAfterEveryMove) {
  for (const WeightStore::Source source : sources()) {
    WeightStore store = make(source);
    for (const int64_t resident : {3, 0, 6, 7, 2}) {
      store.place(resident);
      EXPECT_LE(store.bytes_held(), store.bytes_needed(resident));
      expect_reads(store, {0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4, 5, 6});
      expect_reads(store, {6, 5, 4, 3, 2, 1, 0});
      expect_reads(store, {4, 4, 6, 4, 0, 5, 5});
    }
  }
}

TEST_P(Store, SurvivesAWrongGuessOfTheNextBlock) {
  WeightStore store = make(WeightStore::Source::host_copy);
  store.place(1);
  store.borrow(2, 3);
  store.borrow(5, 2);
  expect_reads(store, {3, 6, 2});
}

TEST_P(Store, ReadsEachBlockOnceAndOnlyWhenItIsNeeded) {
  WeightStore store = make(WeightStore::Source::host_copy);
  store.borrow(4, 5);
  EXPECT_EQ(loads, 1);
  store.place(2);
  expect_reads(store, {0, 1, 2, 3, 4, 5, 6});
  store.place(kBlocks);
  EXPECT_EQ(loads, kBlocks);
}

TEST_P(Store, StaysUsableWhenPlacingIsInterrupted) {
  for (const WeightStore::Source source : sources()) {
    WeightStore store = make(source);
    EXPECT_TRUE(test::fails_with([&] { store.place(2, [](int64_t done) { done < 3 ? void() : throw Error("stop"); }); },
                                 {"stop"}));
    expect_reads(store, {2, 3, 4, 5, 0});
    store.place(2);
    expect_reads(store, {0, 1, 2, 3, 4, 5, 6});
  }
}

HB_TEST_ON_EVERY_BACKEND(Store);

}  // namespace
}  // namespace halfbyte::nn
