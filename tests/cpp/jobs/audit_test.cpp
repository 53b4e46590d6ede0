#include "jobs/h3/sample/audit.h"

#include "nn/fusion.h"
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

}  // namespace
}  // namespace halfbyte::test
