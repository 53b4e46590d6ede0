#include "ops/backward.h"

#include <cmath>

#include "nn/adapter.h"
#include "nn/weight_store.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class Backward : public BackendTest {
 protected:
  /// A copy on the device, so that operations in place leave the original alone.
  Tensor put(const Tensor& host) { return host ? ctx().upload(host) : host; }
  double error(const Tensor& actual, const Tensor& expected) {
    return relative_error(ctx().download(actual), expected);
  }
};

// In f32 only the order of the sums differs. In bf16 a result may fall on the other side of a rounding, 2^-8.
double bound(DType dtype) { return dtype == DType::f32 ? 1e-5 : 4e-3; }

double inner(const Tensor& a, const Tensor& b) {
  const std::vector<float> first = a.floats();
  const std::vector<float> second = b.floats();
  double sum = 0;
  for (size_t i = 0; i < first.size(); ++i) sum += double{first[i]} * second[i];
  return sum;
}

Tensor scaled(const Tensor& x, float factor) {
  std::vector<float> values = x.floats();
  for (float& value : values) value *= factor;
  return Tensor::from(values, x.shape()).to(x.dtype());
}

Heads bands(const Tensor& qkv, int64_t head_dim) {
  const int64_t width = qkv.cols() / 3;
  return {qkv.slice_cols(0, width), qkv.slice_cols(width, 2 * width), qkv.slice_cols(2 * width, 3 * width), head_dim};
}

/// A host layer of two parts with a branch, of which the second may scale and rotate its input.
nn::Linear two_part_layer(Context& ctx, Format format, bool is_plain) {
  LinearWeights second{random_matrix(format, 40, 128, 2)};
  if (!is_plain) {
    second.pre_quant_scale = random_normal({128}, DType::f32, 3, 2);
    second.matrix.rotation_group = format == Format::int8 ? 64 : 0;
  }
  return nn::Linear(ctx, {is_plain ? LinearWeights{random_matrix(format, 32, 128, 1)} : second, second});
}

// A layer is linear in its input and in each factor, so each gradient must satisfy <dy, f(v)> = <gradient, v>.
TEST_P(Backward, ALayersGradientsAreItsAdjoints) {
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::fp8, Format::int8, Format::dense}) {
    for (const bool is_plain : {true, false}) {
      nn::Linear layer = two_part_layer(ctx(), format, is_plain);
      layer.move_to(device());
      const Tensor x = random_normal({37, 128}, DType::f32, 4);
      const Tensor dy = random_normal({37, layer.outputs()}, DType::f32, 5);
      const auto response = [&] { return inner(dy, ctx().download(layer(ctx(), RowSource::plain(put(x))))); };
      const double frozen = response();
      const nn::LowRank pair{random_normal({8, 128}, DType::f32, 6), random_normal({layer.outputs(), 8}, DType::f32, 7),
                             0.5F};
      nn::Lora branch = nn::join_loras({pair}, layer.outputs(), DType::f32);
      nn::move_together(ctx(), nn::tensors_of(branch));
      layer.set_lora(branch);
      const nn::LoraGradient sums{Tensor::zeros({8, 128}, DType::f32, device()),
                                  Tensor::zeros({layer.outputs(), 8}, DType::f32, device())};
      const Tensor dx = ctx().download(layer.backward(ctx(), put(dy), RowSource::plain(put(x)), sums));
      const double adapted = response();
      // Both sides are sums of thousands of terms of either sign, so they are held to the size of those terms.
      const double slack = 1e-5 * std::sqrt(inner(dx, dx));
      EXPECT_NEAR(inner(dx, x), adapted, slack) << name_of(format) << is_plain;
      EXPECT_NEAR(inner(ctx().download(sums.down), pair.down), adapted - frozen, slack) << name_of(format);
      EXPECT_NEAR(inner(ctx().download(sums.up), pair.up), adapted - frozen, slack) << name_of(format);
    }
  }
}

TEST_P(Backward, TheInputsGradientMatchesTheReferenceAtRaggedSizes) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [format, outputs, inputs] :
         {std::tuple{Format::nvfp4, 136, 208}, {Format::mxfp4, 264, 96}, {Format::dense, 7, 33}}) {
      const QuantMatrix w = random_matrix(format, outputs, inputs);
      for (const int64_t rows : {1, 70}) {
        const Tensor dy = random_normal({rows, outputs}, dtype);
        EXPECT_LE(error(ops::linear_backward(ctx(), put(dy), w.to(device())), ops::linear_backward(reference(), dy, w)),
                  bound(dtype))
            << name_of(format) << " " << rows;
      }
    }
  }
}

TEST_P(Backward, OuterProductsAddToWhatIsThere) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [rows, left, right] : {std::tuple{1, 8, 5}, {333, 520, 24}, {130, 16, 1031}}) {
      const Tensor a = random_normal({rows, left}, dtype, 1);
      const Tensor b = random_normal({rows, right}, dtype, 2);
      const Tensor expected = random_normal({left, right}, DType::f32, 3);
      const Tensor sums = put(expected);
      ops::add_outer_products(ctx(), put(a), put(b), sums);
      ops::add_outer_products(reference(), a, b, expected);
      EXPECT_LE(error(sums, expected), bound(DType::f32)) << rows;
    }
  }
}

TEST_P(Backward, RowPassesMatchTheReference) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t cols : {37, 5376}) {
      const Tensor x = random_normal({5, cols}, dtype, 1);
      const Tensor dy = random_normal({5, cols}, dtype, 2);
      const Tensor table = random_normal({3, cols}, dtype, 3);
      const Tensor rows = random_indices(5, 3);
      const RowSource norm = RowSource::norm(x, random_normal({cols}, DType::f32, 4, 1), 1e-5F, {table, table, rows});
      EXPECT_LE(error(ops::norm_backward(ctx(), move_to(norm, device()), put(dy), put(x)),
                      ops::norm_backward(reference(), norm, dy.clone(), x)),
                bound(dtype));
      EXPECT_LE(error(ops::gate_backward(ctx(), {put(x), put(table), put(rows)}, put(dy)),
                      ops::gate_backward(reference(), {x, table, rows}, dy)),
                bound(dtype));
      const Tensor both = random_normal({5, 2 * cols}, dtype, 5);
      EXPECT_LE(
          error(ops::swiglu_backward(ctx(), put(both), put(dy)), ops::swiglu_backward(reference(), both.clone(), dy)),
          bound(dtype));
    }
  }
}

TEST_P(Backward, TheHeadTransformMatchesTheReference) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [head_dim, heads, pairs] : {std::tuple{128, 19, 48}, {40, 3, 18}, {64, 2, 0}}) {
      const Tensor qkv = random_normal({6, 3 * heads * head_dim}, dtype, 1);
      const Tensor expected = random_normal(qkv.shape(), dtype, 2);
      const Tensor gradients = put(expected);
      const HeadTransform transform{random_normal({head_dim}, DType::f32, 3, 1),
                                    random_normal({head_dim}, DType::f32, 4), 1e-5F,
                                    pairs > 0 ? random_normal({6, pairs, 2}, DType::f32, 5) : Tensor()};
      ops::transform_heads_backward(ctx(), bands(put(qkv), head_dim),
                                    {put(transform.q_gain), put(transform.k_gain), 1e-5F, put(transform.rotation)},
                                    bands(gradients, head_dim));
      ops::transform_heads_backward(reference(), bands(qkv, head_dim), transform, bands(expected, head_dim));
      EXPECT_LE(error(gradients, expected), bound(dtype)) << head_dim;
    }
  }
}

class AttentionBackward : public Backward {
 protected:
  void check(const Tensor& qkv, int64_t head_dim) {
    const Tensor dy = random_normal({qkv.rows(), qkv.cols() / 3}, qkv.dtype(), 9);
    const AttentionOutput kept = ops::attention_with_log_sums(reference(), bands(qkv, head_dim));
    const Heads expected = bands(qkv.clone(), head_dim);
    ops::attention_backward(reference(), bands(qkv, head_dim), kept, dy, expected);

    const Heads heads = bands(put(qkv), head_dim);
    EXPECT_LE(error(ops::attention_with_log_sums(ctx(), heads).log_sums, kept.log_sums), 1e-5);
    const Heads actual = bands(put(qkv), head_dim);
    ops::attention_backward(ctx(), heads, {put(kept.out), put(kept.log_sums)}, put(dy), actual);
    // Tensor cores take the weights and the scores' gradients in bf16, which is a second rounding.
    const double most = qkv.dtype() == DType::f32 ? 2e-5 : 2 * bound(DType::bf16);
    EXPECT_LE(error(actual.q, expected.q), most) << qkv.rows() << " rows of " << head_dim;
    EXPECT_LE(error(actual.k, expected.k), most) << qkv.rows() << " rows of " << head_dim;
    EXPECT_LE(error(actual.v, expected.v), most) << qkv.rows() << " rows of " << head_dim;
  }
};

TEST_P(AttentionBackward, MatchesTheReferenceWhenRowsDoNotFillATile) {
  for (const int64_t rows : {5, 64, 129, 290}) check(random_normal({rows, int64_t{6} * 128}, DType::bf16), 128);
  check(random_normal({261, int64_t{6} * 40}, DType::f32), 40);
  check(random_normal({33, int64_t{3} * 128}, DType::f32), 128);
  check(random_normal({33, int64_t{6} * 64}, DType::bf16), 64);
}

TEST_P(AttentionBackward, StaysFiniteWhenEveryLogitIsFarBelowZero) {
  const Tensor qkv = random_normal({70, int64_t{3} * 128}, DType::bf16, 1, 3);
  copy(scaled(bands(qkv, 128).k.clone(), -1.5F), bands(qkv, 128).k);
  const Heads heads = bands(put(qkv), 128);
  const Tensor gradients = put(qkv);
  ops::attention_backward(ctx(), heads, ops::attention_with_log_sums(ctx(), heads), heads.v, bands(gradients, 128));
  const Tensor result = ctx().download(gradients);
  EXPECT_TRUE(std::isfinite(inner(result, result)));
}

TEST_P(AttentionBackward, Repeats) {
  // On a GPU, enough blocks that some start when others have ended.
  const int64_t rows = device().is_gpu() ? 2500 : 70;
  const Heads heads = bands(put(random_normal({rows, int64_t{24} * 128}, DType::bf16)), 128);
  const AttentionOutput kept = ops::attention_with_log_sums(ctx(), heads);
  const auto gradients = [&] {
    const Tensor all = ctx().empty({rows, int64_t{24} * 128}, DType::bf16);
    ops::attention_backward(ctx(), heads, kept, heads.v, bands(all, 128));
    return ctx().download(all);
  };
  EXPECT_TRUE(same_bits(gradients(), gradients()));
}

HB_TEST_ON_EVERY_BACKEND(Backward);
HB_TEST_ON_EVERY_BACKEND(AttentionBackward);

}  // namespace
}  // namespace halfbyte::test
