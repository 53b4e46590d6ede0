#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/reference/reference.h"
#include "ops/attention.h"
#include "support/heads.h"
#include "support/kernel_watch.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

void add_to(const Tensor& x, float amount) {
  for (int64_t row = 0; row < x.rows(); ++row) {
    for (int64_t col = 0; col < x.cols(); ++col) x.row<float>(row)[col] += amount;
  }
}

class QuantizedAttention : public BackendTest {
 protected:
  /// The 8-bit modes that this set of kernels has.
  std::vector<AttentionMode> modes;

  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    for (const AttentionMode mode : {AttentionMode::int8, AttentionMode::int8_fp8}) {
      if (kernels::backend(ctx()).offers(ctx(), mode, DType::bf16, 128)) modes.push_back(mode);
    }
  }

  /// The kernel against the reference of its own mode, for the first `queries` and `keys` rows.
  double error(const Tensor& qkv, int64_t query_heads, int64_t key_heads, int64_t queries, int64_t keys,
               AttentionMode mode) {
    const auto heads_on = [&](Device where) {
      const Heads heads = split_heads(qkv.to(DType::bf16).to(where), query_heads, key_heads);
      return Heads{heads.q.slice_rows(0, queries), heads.k.slice_rows(0, keys), heads.v.slice_rows(0, keys), 128};
    };
    return relative_error(ops::attention(ctx(), heads_on(device()), {.mode = mode}),
                          kernels::reference::quantized_attention(heads_on(Device::cpu()), mode, ctx().threads()));
  }
};

TEST_P(QuantizedAttention, EveryTunedGpuSetHasInt8) {
  ASSERT_FALSE(modes.empty());
  EXPECT_EQ(modes.front(), AttentionMode::int8);
}

// The result's own rounding to bf16 is 0.17%. The rest is a few codes that fall the other way on a tie and, in E4M3,
// the tensor core's short sums. Quantisation itself is 1% and 4%.
TEST_P(QuantizedAttention, MatchesItsReferenceAtRaggedLengths) {
  for (const AttentionMode mode : modes) {
    for (const int64_t keys : {1, 2, 63, 65, 127, 128, 193, 700, 2400}) {
      const int64_t queries = keys == 65 ? 300 : std::min<int64_t>(keys, 400);
      EXPECT_LE(error(random_normal({std::max(queries, keys), 10L * 128}), 6, 2, queries, keys, mode), 4e-3)
          << cat(keys, " keys ", name_of(mode));
    }
  }
}

TEST_P(QuantizedAttention, QuantisingWithTheTransformGivesTheBitsOfTwoPasses) {
  const HeadTransform transform = random_transform(333, 128, 48, true, device());
  const auto heads = [] { return split_heads(random_normal({333, 15L * 128}, DType::bf16).to(device()), 5, 5); };
  for (const AttentionMode mode : modes) {
    const Heads transformed = heads();
    ops::transform_heads(ctx(), transformed, transform);
    EXPECT_TRUE(same_bits(ops::attention(ctx(), heads(), {transform, mode}),
                          ops::attention(ctx(), transformed, {.mode = mode})))
        << name_of(mode);
  }
}

// The key's logit is about 330 doublings above the rest, which no f32 factor between two windows can span.
TEST_P(QuantizedAttention, OneDominantKeyInAnyWindowTakesAllTheWeight) {
  for (const AttentionMode mode : modes) {
    for (const int64_t dominant : {1, 1700, 3299}) {
      const Tensor qkv = random_normal({3300, 3L * 128});
      const Heads heads = split_heads(qkv, 1, 1);
      add_to(heads.q, 1);
      add_to(heads.k.slice_rows(dominant, dominant + 1), 20);
      EXPECT_LE(error(qkv, 1, 1, 40, 3300, mode), 4e-3) << cat("key ", dominant, " ", name_of(mode));
    }
  }
}

TEST_P(QuantizedAttention, ANanInOneQueryReachesThatRowAlone) {
  const Tensor qkv = random_normal({1700, 3L * 128});
  qkv.row<float>(37)[5] = NAN;
  for (const AttentionMode mode : modes) {
    const Heads heads = split_heads(qkv.to(DType::bf16).to(device()), 1, 1);
    const std::vector<float> out = ops::attention(ctx(), heads, {.mode = mode}).floats();
    const auto is_nan = [](float value) { return std::isnan(value); };
    EXPECT_EQ(std::count_if(out.begin() + 37L * 128, out.begin() + 38L * 128, is_nan), 128) << name_of(mode);
    EXPECT_EQ(std::ranges::count_if(out, is_nan), 128) << name_of(mode);
  }
}

// Queries favour the first half of the keys, whose values share an offset that the overall mean does not remove.
// Kept in the tensor core's accumulator for all 16,384 keys, the sum would lose several per cent.
TEST_P(QuantizedAttention, LongSumsOfValuesWithAMeanDoNotShrink) {
  const Tensor qkv = random_normal({32768, 3L * 128});
  const Heads heads = split_heads(qkv, 1, 1);
  add_to(heads.q, 0.5F);
  add_to(heads.k.slice_rows(0, 16384), 1);
  add_to(heads.v.slice_rows(0, 16384), 2);
  for (const AttentionMode mode : modes) EXPECT_LE(error(qkv, 1, 1, 8, 32768, mode), 1e-2) << name_of(mode);
}

INSTANTIATE_TEST_SUITE_P(On, QuantizedAttention,
                         ::testing::Values(Backend{"gpu_best", Device::gpu(), KernelSet::best},
                                           Backend{"gpu_portable", Device::gpu(), KernelSet::portable}),
                         [](const auto& instance) { return std::string(instance.param.name); });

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

// As in H3's last block, where four channels hold 93% of K's energy. Rounded as they come, the first case errs by 25%.
TEST(ReferenceQuantizedAttention, FourLargeChannelsOfKeysCostLittleAccuracy) {
  Context ctx({.kernels = KernelSet::reference});
  for (const auto& [q_factor, q_outliers] : {std::pair{4.0F, 1 / 25.0F}, {0.9F, 1.0F}}) {  // logits of deviation 4
    Heads heads = split_heads(random_normal({1024, 3L * 128}), 1, 1);
    for (int64_t i = 0; i < 1024L * 128; ++i) {
      const bool is_large = i % 128 == 19 || i % 128 == 34 || i % 128 == 67 || i % 128 == 82;
      heads.q.row<float>(i / 128)[i % 128] *= q_factor * (is_large ? q_outliers : 1);
      heads.k.row<float>(i / 128)[i % 128] *= is_large ? 25 : 1;
    }
    heads.q = heads.q.slice_rows(0, 256);
    const Tensor exact = ops::attention(ctx, heads);
    for (const AttentionMode mode : {AttentionMode::int8, AttentionMode::int8_fp8})
      EXPECT_LE(relative_error(kernels::reference::quantized_attention(heads, mode, ctx.threads()), exact), 0.05);
  }
}

TEST(ReferenceQuantizedAttention, KernelsWithoutAModeRefuseIt) {
  Context ctx;
  const Heads heads = split_heads(random_normal({4, 3L * 128}), 1, 1);
  EXPECT_TRUE(fails_with([&] { ops::attention(ctx, heads, {.mode = AttentionMode::int8}); },
                         {"--attention int8", "sm_80", "--attention exact"}));
}

}  // namespace
}  // namespace halfbyte::test
