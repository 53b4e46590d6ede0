// Sizes, positions and schedules at the real size. The Python tests compare small ones with diffusers.
#include <cmath>

#include "core/error.h"
#include "models/h3/sparsity.h"
#include "runtime/diffusion/sampler.h"
#include "support/support.h"

namespace halfbyte::models::h3 {
namespace {

using namespace runtime;

TEST(H3Packing, PlacesTheRowsOfTheDefaultClip) {
  const LatentSize size = latent_size(1344, 768, 124);
  EXPECT_EQ(size.video_shape(24), (Shape{1, 24, 37, 48, 84}));
  EXPECT_EQ(size.audio_steps, 207);
  const Packing packing(std::vector<Tag>(100, Tag::text), {}, size);
  ASSERT_EQ(packing.rows(), 37810);
  const Tensor positions = packing.positions();
  const auto expect_row = [&](int64_t row, const std::vector<float>& expected) {
    for (int axis = 0; axis < 3; ++axis) EXPECT_NEAR(positions.row<float>(row)[axis], expected[axis], 1e-4) << row;
  };
  expect_row(100, {100, 0, -5.1660F});
  expect_row(514, {100, 3.9051F, -5.1660F});
  expect_row(37809, {300, 27.0870F, 36.1581F});
  EXPECT_EQ(packing.times({1, 1}).timesteps, std::vector<float>{0});
  EXPECT_EQ(packed_rows(100, {}, latent_size(1344, 768, 345)), 104066);
}

// FastVideo's figures for the default clip.
TEST(H3Packing, VsaCutsTheDefaultClipIntoNinePrefixTilesAnd660Cubes) {
  const Packing packing(std::vector<Tag>(100, Tag::text), {}, latent_size(1344, 768, 124));
  for (const auto& [sparsity, kept] : {std::pair{0.8, 132}, {0.9, 66}}) {
    const BlockSparsity tiles = sparsity_of(packing, {.method = SparseMethod::vsa, .vsa_sparsity = sparsity});
    EXPECT_EQ(tiles.prefix_blocks, 9);
    EXPECT_EQ(tiles.row_map.rows(), 669);
    EXPECT_EQ(tiles.top_k, kept);
    int short_tiles = 0;
    for (int64_t tile = 0; tile < 669; ++tile) short_tiles += int{tiles.row_map.row<int32_t>(tile)[63] < 0};
    EXPECT_EQ(short_tiles, 122);
  }
}

TEST(H3Packing, RoundsFramesUpAndNamesTheNearestSizes) {
  for (const auto& [asked, aligned] : {std::pair{1, 5}, {5, 5}, {6, 22}, {22, 22}, {120, 124}, {125, 141}})
    EXPECT_EQ(align_frames(asked), aligned);
  EXPECT_TRUE(test::fails_with([] { latent_size(1280, 720, 5); }, {"height", "720", "704 or 736"}));
}

TEST(H3Schedule, ShiftsEachStreamOnTheSameGrid) {
  const std::vector<Sigmas> levels = make_sigmas(make_levels(Schedule::linspace, 4), {});
  const std::vector<Sigmas> expected{{1, 1}, {36.0 / 37, 0.9}, {12.0 / 13, 0.75}, {0.8, 0.5}, {0, 0}};
  ASSERT_EQ(levels.size(), expected.size());
  for (size_t i = 0; i < levels.size(); ++i) {
    EXPECT_NEAR(levels[i].video, expected[i].video, 1e-12);
    EXPECT_NEAR(levels[i].audio, expected[i].audio, 1e-12);
    EXPECT_NEAR(sigmas_at(levels[i].video, {}).audio, expected[i].audio, 1e-12);
  }
  // A third of 1000 levels is 333 of them.
  EXPECT_DOUBLE_EQ(make_levels(Schedule::simple, 3)[1], 0.667);
}

/// Data of unit variance make the exact flow x(sigma) = x(1) * sqrt(sigma^2 + (1 - sigma)^2). Returns each stream's
/// distance from it, three quarters of the way.
Sigmas flow_errors(Sampler sampler, int64_t steps) {
  const Shifts shifts{2, 1};
  const std::vector<Sigmas> levels = make_sigmas(make_levels(Schedule::linspace, steps), shifts);
  const auto variance = [](double sigma) { return sigma * sigma + (1 - sigma) * (1 - sigma); };
  const auto one = [](double value) { return Tensor::from(std::vector{static_cast<float>(value)}, {1, 1}); };
  const auto velocity = [&](const Tensor& x, double sigma) {
    return one(x.floats()[0] * (1 - 2 * sigma) / variance(sigma));
  };
  Trajectory trajectory(sampler, levels, shifts, {one(1), one(1)});
  const int64_t last = steps * 3 / 4;
  for (int64_t step = 0; step < last; ++step) {
    const LatentRows x = trajectory.rows();
    trajectory.advance({velocity(x.video, levels[step].video), velocity(x.audio, levels[step].audio)});
  }
  return {std::abs(trajectory.rows().video.floats()[0] - std::sqrt(variance(levels[last].video))),
          std::abs(trajectory.rows().audio.floats()[0] - std::sqrt(variance(levels[last].audio)))};
}

TEST(H3Sampler, EulerIsFirstOrderAndResMultistepSecondInBothStreams) {
  for (const auto& [sampler, order] : {std::pair{Sampler::euler, 1}, {Sampler::res_multistep, 2}}) {
    const Sigmas coarse = flow_errors(sampler, 40);
    const Sigmas fine = flow_errors(sampler, 80);
    EXPECT_NEAR(std::log2(coarse.video / fine.video), order, 0.25);
    EXPECT_NEAR(std::log2(coarse.audio / fine.audio), order, 0.25);
  }
}

TEST(H3Memory, ReadsDecimalAndBinarySizes) {
  EXPECT_EQ(parse_bytes("8G"), 8'000'000'000);
  EXPECT_EQ(parse_bytes("7.5 gb"), 7'500'000'000);
  EXPECT_EQ(parse_bytes("8GiB"), int64_t{8} << 30);
  EXPECT_EQ(parse_bytes("512M"), 512'000'000);
  EXPECT_EQ(parse_bytes("1000"), 1000);
  for (const char* text : {"", "G", "-1G", "0", "8X", "8GG", "nan", "1e30G"})
    EXPECT_TRUE(test::fails_with([&] { parse_bytes(text); }, {"is not a size"})) << text;
}

}  // namespace
}  // namespace halfbyte::models::h3
