#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "support/heads.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

// In bf16, tensor cores round each probability to 8 bits and both sides round the result: 2^-9 / sqrt(3) each.
double tolerance(DType dtype) { return dtype == DType::f32 ? 1e-5 : 4e-3; }

Tensor counting(int64_t begin, int64_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), begin);
  return Tensor::from(values);
}

class AttentionOp : public BackendTest {};

TEST_P(AttentionOp, RopeTableHoldsAtLargePositions) {
  const Tensor positions = Tensor::from(std::vector<int32_t>{0, 1, 131071});
  const std::vector<float> frequencies{1, 0.0371F, 1e-6F};
  const std::vector<float> table =
      ops::rope_table(ctx(), positions.to(device()), Tensor::from(frequencies).to(device()), 1.25F).floats();
  for (int i = 0; i < 9; ++i) {
    const int32_t position = positions.data<int32_t>()[i / 3];
    const double angle = static_cast<float>(position) * frequencies[i % 3];
    EXPECT_NEAR(table[2L * i], 1.25 * std::cos(angle), 1e-6);
    EXPECT_NEAR(table[2L * i + 1], 1.25 * std::sin(angle), 1e-6);
  }
}

TEST_P(AttentionOp, HeadTransformMatchesTheReference) {
  for (const auto& [head_dim, pairs] : {std::pair{128, 48}, {128, 64}, {64, 32}, {256, 32}, {24, 5}, {128, 0}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const bool has_norm : {true, false}) {
        const auto run = [&, head_dim = head_dim, pairs = pairs](Context& context) {
          const Tensor qkv = random_normal({13, 5L * head_dim}, dtype).to(context.device());
          ops::transform_heads(context, split_heads(qkv, 3, 1),
                               random_transform(13, head_dim, pairs, has_norm, context.device()));
          return qkv;
        };
        EXPECT_LE(relative_error(run(ctx()), run(reference())), dtype == DType::f32 ? 1e-6 : 3e-4)
            << cat(head_dim, " ", pairs, " ", name_of(dtype));
      }
    }
  }
}

TEST_P(AttentionOp, UnmaskedAttentionMatchesTheReferenceAtRaggedLengths) {
  for (const auto& [rows, head_dim] : {std::pair{1, 128}, {65, 128}, {128, 64}, {200, 24}, {401, 128}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const auto run = [&, rows = rows, head_dim = head_dim](Context& context) {
        const Tensor qkv = random_normal({rows, 4L * head_dim}, dtype).to(context.device());
        return ops::attention(context, split_heads(qkv, 2, 1),
                              {random_transform(rows, head_dim, head_dim * 3 / 8, true, context.device())});
      };
      EXPECT_LE(relative_error(run(ctx()), run(reference())), tolerance(dtype))
          << cat(rows, " rows of ", head_dim, " ", name_of(dtype));
    }
  }
}

TEST_P(AttentionOp, AFewQueriesMayAttendToManyKeys) {
  const auto run = [&](Context& context) {
    Heads heads = split_heads(random_normal({1500, 6L * 128}, DType::bf16).to(context.device()), 2, 2);
    heads.q = heads.q.slice_rows(7, 12);
    return ops::attention(context, heads);
  };
  EXPECT_LE(relative_error(run(ctx()), run(reference())), tolerance(DType::bf16));
}

// Two chunks of one sequence, one of another, then a step of both. Unwritten slots hold NaN, so none may be read.
TEST_P(AttentionOp, CachedAttentionMatchesTheReferenceInPrefillAndDecode) {
  for (const auto& [head_dim, window] : {std::pair{64, 0}, {128, 0}, {128, 37}, {256, 0}, {20, 0}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const auto run = [&, head_dim = head_dim, window = window](Context& context) {
        const Device place = context.device();
        const Shape shape{2, 600, head_dim};
        const Tensor unwritten = Tensor::from(std::vector<float>(element_count(shape), NAN), shape).to(dtype);
        const KvCache cache{unwritten.clone().to(place), unwritten.clone().to(place),
                            Tensor::from(std::vector<int32_t>{300, 7}).to(place)};
        std::vector<Tensor> outputs;
        const auto step = [&](const std::vector<int32_t>& sequences, const Tensor& positions, bool one_run) {
          const TokenPositions places{Tensor::from(sequences).to(place), positions.to(place), one_run};
          const Heads heads = split_heads(random_normal({positions.size(), 8L * head_dim}, dtype).to(place), 4, 2);
          ops::append_to_cache(context, heads, places, cache);
          outputs.push_back(context.download(ops::cached_attention(context, heads.q, places, cache, window)));
        };
        step(std::vector<int32_t>(150, 1), counting(0, 150), true);
        step(std::vector<int32_t>(3, 0), counting(0, 3), true);
        step(std::vector<int32_t>(131, 1), counting(150, 131), true);
        step({1, 0}, Tensor::from(std::vector<int32_t>{281, 3}), false);
        return outputs;
      };
      const std::vector<Tensor> actual = run(ctx());
      const std::vector<Tensor> expected = run(reference());
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_LE(relative_error(actual[i], expected[i]), tolerance(dtype))
            << cat("step ", i, ", heads of ", head_dim, ", window ", window, " ", name_of(dtype));
      }
    }
  }
}

// Lengths on both sides of where a row's keys are split more finely, and of where a split grows past one tile.
TEST_P(AttentionOp, DecodedRowsMatchTheReferenceAndThemselvesAlone) {
  const std::vector<int32_t> positions{0, 63, 64, 2047, 2048, 2700};
  for (const auto& [head_dim, heads, window] : {std::tuple{256, 6, 0}, {128, 11, 2100}, {64, 1, 70}}) {
    const Shape shape{1, 2701, head_dim};
    const KvCache cache{random_normal(shape, DType::bf16, 1), random_normal(shape, DType::bf16, 2)};
    const Tensor q = random_normal({6, 1L * heads * head_dim}, DType::bf16);
    const auto run = [&, window = window](Context& context, int64_t first, int64_t end) {
      const Device place = context.device();
      const TokenPositions places{Tensor::zeros({end - first}, DType::i32).to(place),
                                  Tensor::from(positions).slice_rows(first, end).to(place)};
      return context.download(ops::cached_attention(context, q.to(place).slice_rows(first, end), places,
                                                    {cache.keys.to(place), cache.values.to(place)}, window));
    };
    const Tensor actual = run(ctx(), 0, 6);
    const Tensor expected = run(reference(), 0, 6);
    for (int64_t row = 0; row < 6; ++row) {
      EXPECT_LE(relative_error(actual.slice_rows(row, row + 1), expected.slice_rows(row, row + 1)),
                tolerance(DType::bf16))
          << cat("position ", positions[row], ", heads of ", head_dim);
    }
    EXPECT_TRUE(same_bits(run(ctx(), 5, 6), actual.slice_rows(5, 6))) << head_dim;
  }
}

TEST_P(AttentionOp, TransformingOnTheWayToTheCacheChangesNoBit) {
  for (const auto& [head_dim, pairs] : {std::pair{256, 32}, {64, 32}, {24, 5}}) {
    const TokenPositions places{Tensor::from(std::vector<int32_t>{1, 0, 2}).to(device()), counting(3, 3).to(device())};
    const auto run = [&, head_dim = head_dim, pairs = pairs](bool is_fused) {
      const Heads heads = split_heads(random_normal({3, 16L * head_dim}, DType::bf16).to(device()), 12, 2);
      const HeadTransform transform = random_transform(3, head_dim, pairs, true, device());
      const Tensor empty = Tensor::zeros({2, 21, head_dim}, DType::bf16);
      const KvCache cache{empty.clone().to(device()), empty.clone().to(device()),
                          Tensor::from(std::vector<int32_t>{14, 0, 7}).to(device())};
      if (is_fused) {
        ops::transform_and_append(ctx(), heads, transform, places, cache);
      } else {
        ops::transform_heads(ctx(), heads, transform);
        ops::append_to_cache(ctx(), heads, places, cache);
      }
      return std::vector{ctx().download(heads.q), ctx().download(cache.keys), ctx().download(cache.values)};
    };
    EXPECT_TRUE(std::ranges::equal(run(true), run(false), same_bits)) << head_dim;
  }
}

HB_TEST_ON_EVERY_BACKEND(AttentionOp);

TEST(ReferenceAttention, WeighsValuesByTheSoftmaxOfScaledScores) {
  Context ctx({.kernels = KernelSet::reference});
  // Scores of 0 and ln 3 give weights of 1/4 and 3/4.
  const Heads heads{Tensor::from(std::vector<float>{2 * std::log(3.0F), 0, 0, 0}, {1, 4}),
                    Tensor::from(std::vector<float>{0, 5, 0, 0, 1, 0, 0, 0}, {2, 4}),
                    Tensor::from(std::vector<float>{4, 0, 8, 0, 0, 4, 4, 0}, {2, 4}), 4};
  EXPECT_LE(relative_error(ops::attention(ctx, heads), Tensor::from(std::vector<float>{1, 3, 5, 0})), 1e-6);
}

}  // namespace
}  // namespace halfbyte::test
