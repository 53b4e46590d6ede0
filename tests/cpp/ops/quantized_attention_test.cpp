#include "core/error.h"
#include "kernels/reference/reference.h"
#include "ops/attention.h"
#include "support/heads.h"
#include "support/kernel_watch.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

constexpr AttentionMode kModes[] = {AttentionMode::int8, AttentionMode::int8_fp8};

void add_to(const Tensor& x, float amount) {
  for (int64_t row = 0; row < x.rows(); ++row) {
    for (int64_t col = 0; col < x.cols(); ++col) x.row<float>(row)[col] += amount;
  }
}

class HopperAttention : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0 || gpu::properties(0).capability != 90) GTEST_SKIP() << "needs a Hopper GPU";
    ctx = make_context({.device = Device::gpu()});
  }

  /// The kernel against the reference of its own mode, for the first `queries` rows.
  double error(const Tensor& qkv, int64_t query_heads, int64_t key_heads, int64_t queries, AttentionMode mode) {
    const auto heads_on = [&](Device device) {
      Heads heads = split_heads(qkv.to(DType::bf16).to(device), query_heads, key_heads);
      heads.q = heads.q.slice_rows(0, queries);
      return heads;
    };
    return relative_error(ops::attention(*ctx, heads_on(Device::gpu()), {}, mode),
                          kernels::reference::quantized_attention(heads_on(Device::cpu()), mode, ctx->threads()));
  }

  std::unique_ptr<Context> ctx;
};

// The result's own rounding to bf16 is 0.17%. The rest is a few codes that fall the other way on a tie and, in E4M3,
// the tensor core's short sums. Quantisation itself is 1% and 4%.
TEST_F(HopperAttention, EightBitModesMatchTheirReferenceAtRaggedLengths) {
  for (const AttentionMode mode : kModes) {
    for (const int64_t rows : {1, 2, 127, 128, 193, 700, 2400}) {
      EXPECT_LE(error(random_normal({rows, 10L * 128}), 6, 2, std::min<int64_t>(rows, 400), mode), 4e-3)
          << cat(rows, " rows ", name_of(mode));
    }
  }
}

TEST_F(HopperAttention, QuantisingWithTheTransformGivesTheBitsOfTwoPasses) {
  const HeadTransform transform = random_transform(333, 128, 48, true, Device::gpu());
  const auto heads = [] { return split_heads(random_normal({333, 15L * 128}, DType::bf16).to(Device::gpu()), 5, 5); };
  for (const AttentionMode mode : kModes) {
    const Heads transformed = heads();
    ops::transform_heads(*ctx, transformed, transform);
    EXPECT_TRUE(same_bits(ops::attention(*ctx, heads(), transform, mode), ops::attention(*ctx, transformed, {}, mode)))
        << name_of(mode);
  }
}

// Queries favour the first half of the keys, whose values share an offset that the overall mean does not remove.
// Kept in the tensor core's accumulator for all 16,384 keys, the sum would lose several per cent.
TEST_F(HopperAttention, LongSumsOfValuesWithAMeanDoNotShrink) {
  const Tensor qkv = random_normal({32768, 3L * 128});
  const Heads heads = split_heads(qkv, 1, 1);
  add_to(heads.q, 0.5F);
  add_to(heads.k.slice_rows(0, 16384), 1);
  add_to(heads.v.slice_rows(0, 16384), 2);
  EXPECT_LE(error(qkv, 1, 1, 8, AttentionMode::int8_fp8), 1e-2);
}

TEST(ReferenceQuantizedAttention, StaysNearExactAttentionEvenWhenKeysAndValuesHaveALargeMean) {
  Context ctx({.kernels = KernelSet::reference});
  Heads heads = split_heads(random_normal({1024, 3L * 128}), 1, 1);
  heads.q = heads.q.slice_rows(0, 64);
  add_to(heads.k, 20);
  const Tensor exact = ops::attention(ctx, heads);
  const auto run = [&](AttentionMode mode) {
    return kernels::reference::quantized_attention(heads, mode, ctx.threads());
  };
  // Rounding noise: 0.65% for each int8 operand, 2.7% for V and 3.1% for P in E4M3.
  EXPECT_LE(relative_error(run(AttentionMode::int8), exact), 0.011);
  add_to(heads.v, 20);
  const Tensor shifted = run(AttentionMode::int8_fp8);
  add_to(shifted, -20);
  EXPECT_LE(relative_error(shifted, exact), 0.042);
}

TEST(ReferenceQuantizedAttention, KernelsWithoutAModeRefuseIt) {
  Context ctx;
  const Heads heads = split_heads(random_normal({4, 3L * 128}), 1, 1);
  EXPECT_TRUE(fails_with([&] { ops::attention(ctx, heads, {}, AttentionMode::int8); },
                         {"--attention int8", "Hopper", "--attention exact"}));
}

}  // namespace
}  // namespace halfbyte::test
