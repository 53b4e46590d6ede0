// The VAEs on synthetic weights: every kernel set against the CPU's f32 run, and what callers rely on beside the
// values. tests/python/test_h3_vae.py holds that run to diffusers.
#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "jobs/synth/synth.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/presets.h"
#include "models/h3_vae/tiles.h"
#include "models/h3_vae/video_vae.h"
#include "ops/vae.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using namespace models::h3_vae;

io::Checkpoint synthesize(const models::SynthModel& inventory) {
  const ScratchFolder folder;
  return io::Checkpoint(jobs::synth(inventory, folder / "vae.safetensors", {.threads = 1}).path);
}

/// Tiles are 3 latents wide, so that small pictures have several.
VideoVae video_vae(
    const models::SynthModel& inventory = models::h3_vae::describe_video_vae(models::h3_vae::tiny_video_vae())) {
  VideoVae vae(synthesize(inventory));
  vae.set_tiling(48, 16);
  return vae;
}

Tensor random_frames(const Shape& shape) {
  Tensor frames = Tensor::empty(shape, DType::u8);
  const Tensor values = random_indices(frames.size(), 256);
  std::copy_n(values.data<int32_t>(), frames.size(), frames.data<uint8_t>());
  return frames;
}

double deviation(const Tensor& tensor) {
  double sum = 0, squares = 0;
  for (const float value : tensor.floats()) sum += value, squares += value * value;
  const auto count = static_cast<double>(tensor.size());
  return std::sqrt(squares / count - sum * sum / count / count);
}

TEST(VideoVae, TilesAndLengthsAreTheReleasedModels) {
  const VideoConfig config;
  const Tiles tiles(config, 768 / 16, 1344 / 16);
  EXPECT_EQ(tiles.tops, (std::vector<int32_t>{0, 10, 21, 32}));
  EXPECT_EQ(tiles.lefts, (std::vector<int32_t>{0, 11, 22, 33, 44, 56, 68}));
  EXPECT_EQ(Tiles(config, 480 / 16, 9).tops, (std::vector<int32_t>{0, 7, 14}));
  for (const auto& [frames, latents] : {std::pair{1, 1}, {5, 2}, {22, 7}, {124, 37}, {362, 107}}) {
    EXPECT_EQ(config.frames_of(latents), frames);
    EXPECT_EQ(config.latents_of(frames), latents);
  }
}

TEST(VideoVae, TheReleasedSizesHaveThePublishedWeights) {
  const auto count = [](const models::SynthModel& inventory) {
    int64_t weights = 0;
    for (const nn::TensorSpec& tensor : inventory.tensors) weights += element_count(tensor.shape);
    return std::pair(std::ssize(inventory.tensors), weights);
  };
  // ComfyUI's files have 562 and 917 tensors. diffusers' 10,415,475,936 bytes lack the mask token and the statistics.
  EXPECT_EQ(count(models::h3_vae::describe_video_vae({})),
            std::pair(int64_t{562}, int64_t{10'415'475'936} / 4 + 2048 + 48));
  EXPECT_EQ(count(models::h3_vae::describe_audio_vae({})).first, 917);
}

TEST(VideoVae, AKeyframeIsSampledWithAClampedVarianceAndRoundedToF16) {
  const VideoConfig config{.latent_channels = 1, .latents_mean = {1}, .latents_std = {2}};
  const Tensor moments = Tensor::from(std::vector<float>{3, 0, 1.0001F, std::log(4.0F), 99, -99}, {2, 1, 1, 3});
  EXPECT_EQ(sampled_latents(config, moments, Tensor::from(std::vector<float>{-2, 1, 1})).floats(),
            (std::vector<float>{-1, (22032.0F - 1) / 2, 0}));  // e^10 is 22026.5
}

TEST(VideoVae, FramesArriveInOrderAsRoundedFloatsAndFewerTilesAtATimeChangeNothing) {
  Context ctx({.threads = 2});
  const VideoVae vae = video_vae();
  VideoDecoder decoder(ctx, vae);
  const Tensor latents = random_normal({24, 9, 2, 4});
  std::vector<float> expected = decoder.decode_all(latents, {.pixels = DType::f32}).floats();
  for (float& value : expected) value = std::rint(255 * value);

  const int64_t least = vae.least_decoder_bytes(ctx.options(), {30, 32, 64});
  EXPECT_LT(least, vae.decoder_bytes(ctx.options(), {30, 32, 64}));
  std::vector<int64_t> firsts;
  std::vector<Tensor> parts;
  int64_t left = -1;
  decoder.decode(latents,
                 [&](int64_t first, const Tensor& frames) { firsts.push_back(first), parts.push_back(frames); },
                 {.max_bytes = least, .progress = [&](int64_t done, int64_t total) { left = total - done; }});
  EXPECT_EQ(firsts, (std::vector<int64_t>{0, 17}));
  EXPECT_TRUE(join_rows(parts).floats() == expected);
  EXPECT_EQ(left, 0);
  EXPECT_TRUE(fails_with([&] { decoder.decode_all(latents, {.max_bytes = least - 1}); }, {"64x32", "limit"}));
}

TEST(VideoVae, TheShortestClipsRepeatTheirLastLatent) {
  Context ctx({.threads = 2});
  VideoDecoder decoder(ctx, video_vae());
  const Tensor one = random_normal({24, 1, 1, 1}), seven = Tensor::empty({24, 7, 1, 1}, DType::f32);
  for (int64_t i = 0; i < seven.size(); ++i) seven.data<float>()[i] = one.data<float>()[i / 7];
  const Tensor whole = decoder.decode_all(seven);
  EXPECT_TRUE(same_bits(decoder.decode_all(one), whole.slice_rows(0, 1)));
  EXPECT_TRUE(
      same_bits(decoder.decode_all(seven.slice_cols(0, 2).clone().reshape({24, 2, 1, 1})), whole.slice_rows(0, 5)));
}

class Vaes : public BackendTest {
 protected:
  Context host_{{.threads = 2}};
};

TEST_P(Vaes, TheVideoDecoderAgreesInF32AndIsCloseInBf16WithinItsMemory) {
  const VideoVae vae = video_vae();
  const Tensor latents = random_normal({24, 8, 4, 4});
  const Tensor expected = VideoDecoder(host_, vae).decode_all(latents, {.pixels = DType::f32});
  EXPECT_GE(deviation(expected), 0.1);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Options chosen = options();
    chosen.dtype = dtype;
    Context own(chosen);
    const Tensor actual = VideoDecoder(own, vae).decode_all(latents, {.pixels = DType::f32});
    // A few roundings to bf16 of values that are scaled by 0.23 and then shifted by 0.45.
    // f16, which takes its place where it can, has three more bits.
    EXPECT_LE(relative_error(actual, expected), dtype == DType::f32 ? 2e-6 : ops::offers_f16(own) ? 2.5e-4 : 2e-3);
    EXPECT_LE(own.arena().reserved_bytes(), vae.decoder_bytes(chosen, {26, 64, 64}));
  }
}

TEST_P(Vaes, TheVideoEncoderAgreesOnAnImageAndThenAClip) {
  const VideoVae vae = video_vae();
  VideoEncoder expected(host_, vae), actual(ctx(), vae);
  for (const Shape& shape : {Shape{1, 48, 80, 3}, Shape{2, 32, 32, 3}}) {
    const Tensor frames = random_frames(shape), moments = expected.moments(frames);
    EXPECT_GE(deviation(moments), 0.1);
    EXPECT_LE(relative_error(actual.moments(frames), moments), 2e-5);
  }
}

TEST_P(Vaes, TheVideoEncoderIsCloseInBf16) {
  // One large tile: a norm over a few positions would magnify the roundings, of which some 60 follow one another.
  const VideoVae vae(video_vae().checkpoint());
  const Tensor image = random_frames({1, 96, 96, 3});
  EXPECT_LE(
      relative_error(VideoEncoder(ctx(), vae, DType::bf16).moments(image), VideoEncoder(host_, vae).moments(image)),
      3e-2);
}

TEST_P(Vaes, BothVideoModelsTakeF16ForBf16) {
  Options chosen = options();
  chosen.dtype = DType::bf16;
  if (!device().is_gpu()) chosen.kernels = KernelSet::reference;
  Context own(chosen);
  if (!ops::offers_f16(own)) GTEST_SKIP() << "these kernels have no f16";
  const VideoVae vae(video_vae().checkpoint());
  // An eighth of the bounds in bf16.
  const Tensor image = random_frames({1, 96, 96, 3}), latents = random_normal({24, 2, 2, 3});
  const double error = relative_error(VideoEncoder(own, vae).moments(image), VideoEncoder(host_, vae).moments(image));
  EXPECT_LE(error, 3.75e-3);
  EXPECT_GE(error, 1e-4);
  EXPECT_LE(relative_error(VideoDecoder(own, vae).decode_all(latents, {.pixels = DType::f32}),
                           VideoDecoder(host_, vae).decode_all(latents, {.pixels = DType::f32})),
            2.5e-4);
}

TEST_P(Vaes, TheAudioVaeAgreesAndIgnoresTheContextsDtype) {
  const AudioVae vae(synthesize(models::h3_vae::describe_audio_vae(models::h3_vae::tiny_audio_vae())));
  Options chosen = options();
  chosen.dtype = DType::bf16;
  Context own(chosen);
  const Tensor latents = random_normal({2, 32, 2}), waveform = vae.decode(host_, latents);
  EXPECT_GE(deviation(waveform), 0.01);
  EXPECT_LT(std::ranges::max(waveform.floats()), 1);
  EXPECT_LE(relative_error(vae.decode(own, latents), waveform), 2e-5);
  EXPECT_LE(own.arena().reserved_bytes(), vae.decoder_bytes(2));
  EXPECT_LE(relative_error(vae.encode(own, waveform), vae.encode(host_, waveform)), 2e-5);
}

TEST_P(Vaes, PixelsThatAreNotFiniteAreAnErrorAndNotBlack) {
  models::SynthModel inventory = models::h3_vae::describe_video_vae(models::h3_vae::tiny_video_vae());
  std::ranges::find(inventory.tensors, "decoder.transformer_blocks.1.ff.w2.weight", &nn::TensorSpec::name)->init.mean =
      NAN;
  VideoDecoder decoder(ctx(), video_vae(inventory));
  EXPECT_TRUE(fails_with(
      [&] {
        decoder.decode_all(random_normal({24, 7, 1, 1}));
      },
      {"frame 0", "NaN", "vae.safetensors"}));
}

HB_TEST_ON_EVERY_BACKEND(Vaes);

}  // namespace
}  // namespace halfbyte::test
