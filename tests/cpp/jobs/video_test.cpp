#include <cmath>

#include "jobs/h3/video/clip_decoder.h"
#include "jobs/h3/video/media_encoder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

std::pair<int64_t, int64_t> canvas(std::optional<int64_t> width, std::optional<int64_t> height, jobs::Canvas like) {
  const jobs::Canvas chosen = jobs::choose_canvas(width, height, like);
  return {chosen.width, chosen.height};
}

TEST(Canvas, FollowsThePublishedSizes) {
  using Sides = std::pair<int64_t, int64_t>;
  EXPECT_EQ(canvas({}, {}, {16, 9}), Sides(1344, 768));
  EXPECT_EQ(canvas({}, {}, {1080, 1920}), Sides(768, 1344));
  EXPECT_EQ(canvas({}, {}, {4, 3}), Sides(1024, 768));
  EXPECT_EQ(canvas({}, {}, {1, 1}), Sides(768, 768));
  EXPECT_EQ(canvas({}, {}, {21, 9}), Sides(1536, 672));
  EXPECT_EQ(canvas(864, {}, {16, 9}), Sides(864, 480));
  EXPECT_EQ(canvas({}, 480, {16, 9}), Sides(864, 480));
  EXPECT_EQ(canvas(64, 32, {9, 1}), Sides(64, 32));
  EXPECT_TRUE(fails_with([] { canvas({}, {}, {900, 100}); }, {"900x100", "4:1"}));
}

Json sound_report(const std::vector<float>& samples) {
  return jobs::finish_sound(Tensor::from(samples, {2, 3}), 3, 32000).report;
}

TEST(Sound, EachFaultIsReportedByItself) {
  EXPECT_TRUE(sound_report({0.1F, -0.5F, 0.2F, 0, 0, 0})["problems"].array().empty());
  const Json clipped = sound_report({1, -1, 0.2F, 0, 1, 0});
  EXPECT_EQ(clipped["clipped"].number(), 0.5);
  const Json constant = sound_report({0.25F, 0.25F, 0.25F, 0, 0, 0});
  EXPECT_TRUE(constant["constant"].boolean());
  const Json lost = sound_report({NAN, NAN, NAN, INFINITY, NAN, NAN});
  EXPECT_EQ(lost["not_finite"].integer(), 6);
  for (const Json* report : {&clipped, &constant, &lost}) EXPECT_EQ((*report)["problems"].array().size(), 1U);
}

TEST(Sound, IsCutOrPaddedAndMadeFinite) {
  const Tensor waveform = Tensor::from(std::vector<float>{0.5F, NAN, -0.5F, 0.25F}, {2, 2});
  EXPECT_EQ(jobs::finish_sound(waveform, 1, 8).waveform.floats(), (std::vector<float>{0.5F, -0.5F}));
  EXPECT_EQ(jobs::finish_sound(waveform, 3, 8).waveform.floats(), (std::vector<float>{0.5F, 0, 0, -0.5F, 0.25F, 0}));
}

}  // namespace
}  // namespace halfbyte::test
