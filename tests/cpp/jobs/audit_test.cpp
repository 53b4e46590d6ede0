#include "jobs/h3/sample/audit.h"

#include <algorithm>

#include "kernels/reference/reference.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using models::h3::Role;

class Guard : public BackendTest {
 protected:
  Context& int8() {
    Options chosen = options();
    chosen.precision = Precision::w4a8;
    chosen.eight_bit_recipe = Recipe::int8_hadamard;
    if (!int8_) int8_.emplace(chosen);
    return *int8_;
  }

  /// It ignores channels 0 and 1, as trained layers nearly do with massive ones, unless it `reads_all`.
  nn::Linear layer_of(bool reads_all = false) {
    const Fp4Rows stored = random_matrix(Format::nvfp4, 64, 512).unpack(int8().threads());
    for (int64_t row = 0; row < 64 && !reads_all; ++row) stored.codes.row<uint8_t>(row)[0] = 0;
    nn::Linear layer(int8(), {{QuantMatrix::pack(stored, int8().threads())}});
    layer.move_to(device());
    return layer;
  }

  /// Normal rows, with `size` in channel 0 from `begin` to `end`.
  RowSource rows_with(float size, int64_t begin, int64_t end) {
    const Tensor x = random_normal({200, 512});
    for (int64_t row = begin; row < end; ++row) x.row<float>(row)[0] = size;
    return RowSource::plain(x.to(device()));
  }

  static jobs::Audit make_audit() {
    return {{{Role::text, 0, 10}, {Role::audio, 10, 30}, {Role::video, 30, 200}}, true, true};
  }

 private:
  std::optional<Context> int8_;
};

TEST_P(Guard, MovesALayerToE4m3ForGoodWhenOnlyItsAudioRowsHaveOutliers) {
  Context& context = int8();
  const nn::Linear layer = layer_of();
  const RowSource ordinary = rows_with(0, 0, 0);
  const RowSource spiky = rows_with(2000, 10, 30);

  jobs::Audit audit = make_audit();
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

TEST_P(Guard, MendsOneRowOfALateStepInThatStepAndAddsItsResidualOnce) {
  const nn::Linear layer = layer_of();
  for (const auto& [size, recipe] : {std::pair{2e3F, "e4m3-token"}, {1e8F, "wide"}}) {
    jobs::Audit audit = make_audit();
    const nn::Probe probe(audit);
    for (int step = 0; step < 3; ++step) nn::apply_layer(int8(), probe, "fc2", layer, rows_with(0, 0, 0));
    EXPECT_TRUE(audit.guarded().empty());

    const RowSource spiky = rows_with(size, 101, 102);
    const auto base = [&] { return random_normal({200, 64}, DType::f32, 7).to(device()); };
    const Tensor exact = layer.with_recipe(Recipe::wide).add_to(int8(), {base()}, spiky).slice_rows(101, 102);
    EXPECT_GE(relative_error(layer.add_to(int8(), {base()}, spiky).slice_rows(101, 102), exact), 0.1);
    const Tensor sum = base();
    nn::add_layer(int8(), probe, "fc2", {sum}, layer, spiky, sum);
    EXPECT_LE(relative_error(sum.slice_rows(101, 102), exact), 0.04);
    ASSERT_EQ(audit.guarded().size(), 1);
    EXPECT_EQ(audit.guarded()[0].recipe, recipe);
    EXPECT_GE(audit.guarded()[0].errors[2], 0.1);
  }
}

TEST_P(Guard, WatchesEachPartOfALongSequenceByItself) {
  const nn::Linear layer = layer_of();
  const RowSource spiky = rows_with(2000, 60, 100);
  jobs::Audit audit({{Role::text, 0, 10}, {Role::audio_condition, 10, 120}, {Role::video, 120, 200}}, true, true);
  nn::Probe(audit).in_parts(200, 60, [&](const nn::Probe& probe, int64_t begin, int64_t end) {
    const RowSource own = RowSource::plain(spiky.x.slice_rows(begin, end));
    EXPECT_LE(
        relative_error(nn::apply_layer(int8(), probe, "fc2", layer, own), layer.with_recipe(Recipe::wide)(int8(), own)),
        0.04);
  });
  ASSERT_EQ(audit.guarded().size(), 1);
  EXPECT_EQ(audit.guarded()[0].name, "rows.50.fc2");
  EXPECT_GE(audit.guarded()[0].errors[1], 0.1);
  EXPECT_EQ(audit.report().stages.size(), 4);
}

TEST_P(Guard, MovesOnlyTheLayerThatErrsOfTwoThatShareTheirInput) {
  const nn::Linear blind = layer_of();
  const nn::Linear reading = layer_of(/*reads_all=*/true);
  const RowSource spiky = rows_with(2000, 101, 102);
  for (const bool is_first : {true, false}) {
    jobs::Audit audit = make_audit();
    const auto both = nn::apply_layers(int8(), nn::Probe(audit), "first", is_first ? blind : reading, "second",
                                       is_first ? reading : blind, spiky);
    EXPECT_TRUE(same_bits(both[is_first ? 0 : 1], blind.with_recipe(Recipe::e4m3_token)(int8(), spiky)));
    EXPECT_TRUE(same_bits(both[is_first ? 1 : 0], reading(int8(), spiky)));
    ASSERT_EQ(audit.guarded().size(), 1);
    EXPECT_EQ(audit.guarded()[0].name, is_first ? "first" : "second");
  }
}

TEST_P(Guard, SeesAFailingRowAmongCoarserOnesThatPassInOutputsFarFromTheFirst) {
  // Channels 0 and 1 feed only the first half of the outputs, and channel 2 feeds all.
  const Fp4Rows stored = random_matrix(Format::nvfp4, 4096, 512).unpack(int8().threads());
  for (int64_t row = 2048; row < 4096; ++row) stored.codes.row<uint8_t>(row)[0] = 0;
  nn::Linear layer(int8(), {{QuantMatrix::pack(stored, int8().threads())}});
  layer.move_to(device());
  const Tensor x = random_normal({200, 512});
  for (int64_t row = 30; row < 90; ++row) x.row<float>(row)[2] = 4000;
  x.row<float>(101)[0] = 1000;
  jobs::Audit audit = make_audit();
  nn::apply_layer(int8(), nn::Probe(audit), "fc1", layer, RowSource::plain(x.to(device())));
  ASSERT_EQ(audit.guarded().size(), 1);
  EXPECT_GE(audit.guarded()[0].errors[2], 0.1);
}

HB_TEST_ON_EVERY_BACKEND(Guard);

TEST(SuspectRows, AFewCoarseRowsThatPassedHideNoOther) {
  jobs::SuspectRows suspects;
  std::vector<float> coarseness(1000, 0.04F);
  coarseness[3] = 2;
  EXPECT_EQ(suspects.take(coarseness), std::vector<int64_t>{3});
  coarseness[3] = 2.1F;
  coarseness[700] = 0.2F;
  EXPECT_EQ(suspects.take(coarseness), std::vector<int64_t>{700});
  coarseness[700] = 0.4F;
  EXPECT_EQ(suspects.take(coarseness), std::vector<int64_t>{700});
}

TEST(SuspectRows, ALayerWhoseRowsAreAllCoarseIsTriedOnceOnItsWorst) {
  jobs::SuspectRows suspects;
  std::vector<float> coarseness(1000);
  for (size_t row = 0; row < coarseness.size(); ++row) coarseness[row] = 0.1F + 1e-4F * static_cast<float>(row);
  const std::vector<int64_t> first = suspects.take(coarseness);
  EXPECT_EQ(first.size(), jobs::SuspectRows::kMost);
  EXPECT_EQ(std::ranges::min(first), 1000 - jobs::SuspectRows::kMost);
  std::ranges::reverse(coarseness);
  EXPECT_TRUE(suspects.take(coarseness).empty());
}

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
