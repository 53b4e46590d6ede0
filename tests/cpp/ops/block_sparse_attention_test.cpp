// The kernels against their reference. tests/python/test_torch_block_sparse.py checks the reference against the
// formulas.
#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"
#include "kernels/backend.h"
#include "kernels/reference/block_sparse.h"
#include "ops/attention.h"
#include "support/heads.h"

namespace halfbyte::test {
namespace {

void change(const Tensor& x, const std::function<float(float)>& function) {
  for (int64_t i = 0; i < x.size(); ++i) {
    float& value = x.row<float>(i / x.cols())[i % x.cols()];
    value = function(value);
  }
}

BlockSparsity mask_of(const Shape& shape, const std::function<bool(int64_t head, int64_t i, int64_t j)>& is_listed) {
  const Tensor mask = Tensor::empty(shape, DType::u8);
  for (int64_t at = 0; at < mask.size(); ++at)
    mask.data<uint8_t>()[at] = is_listed(at / mask.cols(), at % mask.cols() / shape[2], at % shape[2]) ? 1 : 0;
  return {.method = SparseMethod::blocks, .block_mask = mask};
}

/// Blocks of 1 to 64 rows, which run backwards.
Tensor ragged_row_map(int64_t rows) {
  std::vector<int32_t> slots;
  for (int64_t block = 0; rows > 0; ++block) {
    const int64_t length = block % 3 == 0 ? 64 : block * 37 % 64 + 1;
    for (int64_t slot = 0; slot < 64; ++slot)
      slots.push_back(slot < length && rows > 0 ? static_cast<int32_t>(--rows) : -1);
  }
  return Tensor::from(slots, {std::ssize(slots) / 64, 64});
}

class BlockSparseAttention : public BackendTest {
 protected:
  std::vector<AttentionMode> modes() {
    std::vector<AttentionMode> offered;
    for (const AttentionMode mode : {AttentionMode::exact, AttentionMode::int8, AttentionMode::int8_fp8}) {
      if (kernels::backend(ctx()).offers(ctx(), mode, DType::bf16, 128)) offered.push_back(mode);
    }
    return offered;
  }

  static Heads in_bf16(const Heads& heads, Device where) {
    const auto put = [&](const Tensor& x) { return x.to(DType::bf16).to(where); };
    return {put(heads.q), put(heads.k), put(heads.v), heads.head_dim};
  }

  Tensor attend(const Heads& heads, BlockSparsity sparsity, AttentionMode mode) {
    for (Tensor* tensor : {&sparsity.gate, &sparsity.row_map, &sparsity.block_mask}) *tensor = tensor->to(device());
    return ops::attention(ctx(), in_bf16(heads, device()), {.mode = mode, .sparsity = sparsity});
  }

  Tensor expected(const Heads& heads, const BlockSparsity& sparsity, AttentionMode mode) {
    const Tensor out = Tensor::empty(heads.q.shape(), DType::f32);
    kernels::reference::block_sparse_attention(reference(), in_bf16(heads, Device::cpu()), sparsity, mode, out);
    return out;
  }

  /// Rounding the result to bf16 costs 0.17%, and the weights 0.15%. In E4M3 the tensor core's short sums add to that.
  void expect_match(const Heads& heads, const BlockSparsity& sparsity, const std::string& what, double bound = 4e-3) {
    for (const AttentionMode mode : modes()) {
      const Tensor out = attend(heads, sparsity, mode);
      EXPECT_LE(relative_error(out, expected(heads, sparsity, mode)), bound) << cat(what, ", ", name_of(mode));
      EXPECT_TRUE(same_bits(out, attend(heads, sparsity, mode))) << cat(what, ", ", name_of(mode));
    }
  }
};

TEST_P(BlockSparseAttention, MatchesItsReferenceOnRaggedLists) {
  for (const auto& [queries, keys] : {std::pair<int64_t, int64_t>{1, 1}, {64, 64}, {65, 129}, {450, 63}, {270, 2200}}) {
    Heads heads = split_heads(random_normal({std::max(queries, keys), 8L * 128}), 4, 2);
    heads = {heads.q.slice_rows(0, queries), heads.k.slice_rows(0, keys), heads.v.slice_rows(0, keys), 128};
    const int64_t blocks = ceil_div(keys, 64);
    // All blocks, the short last one alone, lists that share parts in every way, and some empty lists.
    const auto is_listed = [&](int64_t head, int64_t i, int64_t j) {
      return head == 0   ? true
             : head == 1 ? j == blocks - 1
             : head == 2 ? (j >> i % 3 & 1) == 0
                         : i % 2 == 0 && j % (i + 2) == 0;
    };
    expect_match(heads, mask_of({4, ceil_div(queries, 64), blocks}, is_listed), cat(queries, " by ", keys));
  }
}

TEST_P(BlockSparseAttention, SolAndVsaChooseTheReferencesBlocks) {
  for (const int64_t rows : {40, 838, 4200}) {
    const Heads heads = split_heads(random_normal({rows, 3L * 128}), 1, 1);
    const BlockSparsity sol{.method = SparseMethod::sol, .prefix_blocks = 2};
    const BlockSparsity vsa{.method = SparseMethod::vsa,
                            .prefix_blocks = 1,
                            .top_k = 3,
                            .gate = random_normal({rows, 128}, DType::bf16, 1),
                            .row_map = ragged_row_map(rows)};
    for (BlockSparsity sparsity : {sol, vsa}) {
      expect_match(heads, sparsity, cat(rows, " rows"));
      const Shape shape{1, sparsity.blocks(rows), sparsity.blocks(rows)};
      BlockSparsity on_host = sparsity;
      sparsity.chosen_blocks = Tensor::empty(shape, DType::u8, device()),
      on_host.chosen_blocks = Tensor::empty(shape, DType::u8);
      sparsity.pair_count = Tensor::zeros({1}, DType::i64, device()),
      on_host.pair_count = Tensor::zeros({1}, DType::i64);
      attend(heads, sparsity, modes().back());
      ctx().synchronize();
      expected(heads, on_host, AttentionMode::exact);
      EXPECT_TRUE(same_bits(sparsity.chosen_blocks, on_host.chosen_blocks));
      EXPECT_TRUE(same_bits(sparsity.pair_count, on_host.pair_count));
    }
  }
}

TEST_P(BlockSparseAttention, TiesGoToTheEarlierBlocks) {
  const Heads heads = split_heads(random_normal({40L * 64, 3L * 128}), 1, 1);
  change(heads.k, [](float) { return 0.5F; });
  const Tensor chosen = Tensor::empty({1, 40, 40}, DType::u8, device());
  attend(heads, {.method = SparseMethod::vsa, .prefix_blocks = 1, .top_k = 33, .chosen_blocks = chosen},
         AttentionMode::exact);
  ctx().synchronize();
  EXPECT_TRUE(same_bits(
      chosen, mask_of({1, 40, 40}, [](int64_t, int64_t i, int64_t j) { return i == 0 || j < 34; }).block_mask));
}

// With K's mean removed, the listed keys' logits are still about 30 doublings below zero.
TEST_P(BlockSparseAttention, AllLogitsMayBeNegative) {
  const Heads heads = split_heads(random_normal({384, 3L * 128}), 1, 1);
  change(heads.q, [](float x) { return x + 1; });
  change(heads.k.slice_rows(0, 192), [](float x) { return x - 4; });
  expect_match(heads, mask_of({1, 6, 6}, [](int64_t, int64_t, int64_t j) { return j < 3; }), "negative logits");
}

TEST_P(BlockSparseAttention, ZeroQueriesAverageTheListedValues) {
  const Heads heads = split_heads(random_normal({300, 3L * 128}), 1, 1);
  change(heads.q, [](float) { return 0.0F; });
  expect_match(heads, {.method = SparseMethod::sol}, "zero queries");
}

TEST_P(BlockSparseAttention, OneDominantKeyInAnyWindowTakesAllTheWeight) {
  for (const int64_t dominant : {1, 1700, 3299}) {
    Heads heads = split_heads(random_normal({3300, 3L * 128}), 1, 1);
    heads.q = heads.q.slice_rows(0, 40);
    change(heads.q, [](float x) { return x + 1; });
    change(heads.k.slice_rows(dominant, dominant + 1), [](float x) { return x + 20; });
    expect_match(heads, mask_of({1, 1, 52}, [](auto...) { return true; }), cat("key ", dominant));
  }
}

// The first key's weight is 2^14 times each other's, which is past E4M3's range, but together they outweigh it. Only
// those in its own window, a twentieth, may be lost.
TEST_P(BlockSparseAttention, ASinkDoesNotHideTheManyKeysAfterIt) {
  Heads heads = split_heads(random_normal({32768, 3L * 128}), 1, 1);
  heads.q = heads.q.slice_rows(0, 8);
  change(heads.q, [](float) { return 1.0F; });
  change(heads.k, [](float x) { return x / 4; });
  change(heads.k.slice_rows(0, 1), [](float) { return 0.858F; });
  change(heads.v.slice_rows(0, 1), [](float) { return 3.0F; });
  expect_match(heads, mask_of({1, 1, 512}, [](auto...) { return true; }), "a sink", 0.05);
}

// Kept in the tensor core's accumulator for all 16,384 keys, the sum would lose several per cent.
TEST_P(BlockSparseAttention, LongSumsOfValuesWithAMeanDoNotShrink) {
  Heads heads = split_heads(random_normal({32768, 3L * 128}), 1, 1);
  heads.q = heads.q.slice_rows(0, 8);
  change(heads.v.slice_rows(0, 16384), [](float x) { return x + 2; });
  expect_match(heads, mask_of({1, 1, 512}, [](int64_t, int64_t, int64_t j) { return j < 256; }), "long sums", 1e-2);
}

TEST_P(BlockSparseAttention, ANanInOneQueryReachesThatRowAlone) {
  const Heads heads = split_heads(random_normal({300, 3L * 128}), 1, 1);
  heads.q.row<float>(37)[5] = NAN;
  for (const AttentionMode mode : modes()) {
    const std::vector<float> out = attend(heads, mask_of({1, 5, 5}, [](auto...) { return true; }), mode).floats();
    const auto is_nan = [](float value) { return std::isnan(value); };
    EXPECT_EQ(std::count_if(out.begin() + 37L * 128, out.begin() + 38L * 128, is_nan), 128) << name_of(mode);
    EXPECT_EQ(std::ranges::count_if(out, is_nan), 128) << name_of(mode);
  }
}

// Each persistent thread block takes many tasks, in an order that varies, and reuses its shared memory at once.
TEST_P(BlockSparseAttention, ResultsRepeatWhenTheGpuIsFull) {
  if (!device().is_gpu()) GTEST_SKIP() << "the size is chosen to fill a GPU";
  const Heads heads = in_bf16(split_heads(random_normal({4096, 3L * 48 * 128}), 48, 48), device());
  for (const AttentionMode mode : modes()) {
    const AttentionOptions options{.mode = mode, .sparsity = {.method = SparseMethod::sol, .prefix_blocks = 2}};
    const Tensor first = ops::attention(ctx(), heads, options);
    for (int run = 0; run < 3; ++run) EXPECT_TRUE(same_bits(first, ops::attention(ctx(), heads, options)));
  }
}

TEST_P(BlockSparseAttention, StaysWithinItsBoundOnScratch) {
  const Heads heads = in_bf16(split_heads(random_normal({4200, 3L * 8 * 128}), 8, 8), device());
  const Tensor gate = random_normal(heads.q.shape(), DType::bf16).to(device()), out = gate.clone();
  for (const AttentionMode mode : modes()) {
    for (const BlockSparsity& sparsity : {BlockSparsity{.method = SparseMethod::sol},
                                          BlockSparsity{.method = SparseMethod::vsa, .top_k = 9, .gate = gate}}) {
      Context fresh(options());
      ops::attention(fresh, heads, {.mode = mode, .sparsity = sparsity}, out);
      fresh.synchronize();
      EXPECT_LE(fresh.arena().peak_used_bytes(), ops::block_sparse_scratch_bytes(8, 128, 66, mode)) << name_of(mode);
    }
  }
}

TEST_P(BlockSparseAttention, TakesHeadsOfAnySize) {
  for (const int64_t head_dim : {8, 72, 256}) {
    const auto part = [&](uint64_t seed) { return random_normal({400, 2 * head_dim}, DType::f32, seed); };
    const Heads heads{part(1), part(2), part(3), head_dim};
    const BlockSparsity sol{.method = SparseMethod::sol};
    EXPECT_LE(relative_error(attend(heads, sol, AttentionMode::exact), expected(heads, sol, AttentionMode::exact)),
              4e-3);
  }
}

HB_TEST_ON_EVERY_BACKEND(BlockSparseAttention);

// As in H3's last block, where four channels hold 93% of K's energy.
TEST(ReferenceBlockSparseAttention, FourLargeChannelsOfKeysCostLittleAccuracy) {
  Context ctx({.kernels = KernelSet::reference});
  const Heads heads = split_heads(random_normal({1024, 3L * 128}), 1, 1);
  change(heads.q, [](float x) { return 4 * x; });
  for (const int64_t channel : {19, 34, 67, 82}) {
    change(heads.q.slice_cols(channel, channel + 1), [](float x) { return x / 25; });
    change(heads.k.slice_cols(channel, channel + 1), [](float x) { return x * 25; });
  }
  const BlockSparsity sol{.method = SparseMethod::sol};
  const Tensor exact = ops::attention(ctx, heads, {.sparsity = sol}), out = exact.clone();
  for (const AttentionMode mode : {AttentionMode::int8, AttentionMode::int8_fp8}) {
    kernels::reference::block_sparse_attention(ctx, heads, sol, mode, out);
    EXPECT_LE(relative_error(out, exact), 0.05) << name_of(mode);
  }
}

}  // namespace
}  // namespace halfbyte::test
