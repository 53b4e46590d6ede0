#include "jobs/h3/sample/audit.h"

#include "kernels/reference/reference.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using models::h3::Role;

class Guard : public BackendTest {};

TEST_P(Guard, MovesALayerToE4m3ForGoodWhenOnlyItsAudioRowsHaveOutliers) {
  Options int8 = options();
  int8.precision = Precision::w4a8;
  int8.eight_bit_recipe = Recipe::int8_hadamard;
  Context context(int8);
  const Fp4Rows stored = random_matrix(Format::nvfp4, 64, 512).unpack(context.threads());
  for (int64_t row = 0; row < 64; ++row) stored.codes.row<uint8_t>(row)[0] = 0;
  nn::Linear layer(context, {{QuantMatrix::pack(stored, context.threads())}});
  layer.move_to(device());
  const Tensor x = random_normal({200, 512});
  const RowSource ordinary = RowSource::plain(x.clone().to(device()));
  for (int64_t row = 10; row < 30; ++row) x.row<float>(row)[0] = 2000;
  const RowSource spiky = RowSource::plain(x.to(device()));

  jobs::Audit audit({{Role::text, 0, 10}, {Role::audio, 10, 30}, {Role::video, 30, 200}}, true, true);
  const nn::Probe probe(audit);
  EXPECT_TRUE(same_bits(nn::apply_layer(context, probe, "calm", layer, ordinary), layer(context, ordinary)));
  const Tensor guarded = nn::apply_layer(context, probe, "spiky", layer, spiky);
  EXPECT_LE(relative_error(guarded, layer.with_recipe(Recipe::wide)(context, spiky)), 0.04);
  EXPECT_TRUE(same_bits(nn::apply_layer(context, probe, "spiky", layer, spiky), guarded));

  ASSERT_EQ(audit.guarded().size(), 1);
  const auto [text, audio, video] = audit.guarded()[0].errors;
  EXPECT_GE(audio, 0.1);
  EXPECT_LE(video, 0.015);
  EXPECT_EQ(audit.report().first_out_of_bounds(), nullptr);
}

HB_TEST_ON_EVERY_BACKEND(Guard);

/// The reference with the roundings of the 8-bit modes, which only GPUs offer.
class EightBitReference final : public kernels::Reference {
 public:
  bool offers(Context& /*ctx*/, AttentionMode /*mode*/, DType /*dtype*/, int64_t /*head_dim*/) const override {
    return true;
  }
  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override {
    if (options.mode == AttentionMode::exact) return Reference::attention(ctx, heads, options, out);
    copy(kernels::reference::quantized_attention(heads, options.mode, ctx.threads()), out);
  }
};

TEST(AttentionGuard, FallsBackToExactOnlyWhereEightBitsErr) {
  const EightBitReference kernels;
  Context ctx({.kernels = KernelSet::reference});
  kernels::substitute(ctx, kernels);
  const Heads calm{random_normal({200, 128}, DType::f32, 1), random_normal({200, 128}, DType::f32, 2),
                   random_normal({200, 128}, DType::f32, 3, /*mean=*/0.5F), 128};
  // Keys that differ by a hundredth of their size within each half, under logits of deviation 300.
  const Heads sharp{calm.q.clone(), calm.k.clone(), random_normal({200, 128}, DType::f32, 3), 128};
  for (int64_t i = 0; i < sharp.q.size(); ++i) {
    sharp.q.data<float>()[i] *= 300;
    sharp.k.data<float>()[i] = calm.k.data<float>()[i % 256] + 0.01F * calm.k.data<float>()[i];
  }
  for (const SparseMethod method : {SparseMethod::none, SparseMethod::sol}) {
    jobs::Audit audit({{Role::text, 0, 10}, {Role::audio, 10, 30}, {Role::video, 30, 200}}, false, false);
    const AttentionOptions exact{.sparsity = {.method = method, .prefix_blocks = 1}};
    const AttentionOptions fast{.mode = AttentionMode::int8_fp8, .sparsity = exact.sparsity};
    for (int step = 0; step < 2; ++step) {
      const nn::Probe probe(audit);
      EXPECT_TRUE(same_bits(nn::attention(ctx, probe, "calm", calm, fast), ops::attention(ctx, calm, fast)));
      EXPECT_TRUE(same_bits(nn::attention(ctx, probe, "sharp", sharp, fast), ops::attention(ctx, sharp, exact)));
    }
    ASSERT_EQ(audit.guarded().size(), 1);
    EXPECT_EQ(audit.guarded()[0].recipe, "exact");
  }
}

}  // namespace
}  // namespace halfbyte::test
