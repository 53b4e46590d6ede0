#include <gtest/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "jobs/synth/synth.h"
#include "models/family.h"
#include "support/scratch_folder.h"

namespace halfbyte {
namespace {

const models::Preset& preset_named(std::string_view name) {
  for (const models::Family& family : models::families()) {
    const auto found = std::ranges::find(family.presets, name, &models::Preset::name);
    if (found != family.presets.end()) return *found;
  }
  fail("no preset is named ", name);
}

int64_t count_weights(std::string_view name) {
  const models::Preset& preset = preset_named(name);
  int64_t count = 0;
  for (const nn::TensorSpec& spec : preset.describe({preset.layers, preset.experts}).tensors) {
    if (spec.name.starts_with("mtp.")) continue;  // transformers has no draft head
    count += element_count(spec.shape);
    if (spec.bias == nn::Bias::required) count += element_count(spec.shape) / spec.shape.back();
  }
  return count;
}

/// One layer with two experts, and a vocabulary small enough to write at once.
io::Checkpoint write_small(std::string_view name, Format format, const std::string& path) {
  constexpr int64_t kVocabulary = 64;
  models::SynthModel model = preset_named(name).describe({1, 2, format});
  for (nn::TensorSpec& spec : model.tensors) {
    if (spec.name == "embed_tokens" || spec.name == "lm_head") spec.shape[0] = kVocabulary;
  }
  const bool is_nested = model.config["text_config"].is_object();
  Json text = is_nested ? model.config["text_config"] : model.config;
  text.set("vocab_size", kVocabulary);
  if (is_nested) model.config.set("text_config", text);
  if (!is_nested) model.config = text;
  return io::Checkpoint(jobs::synth(model, path, {.format = format}).path);
}

double mean_square(const QuantMatrix& matrix, ThreadPool& threads) {
  double sum = 0;
  for (const double value : matrix.dequantize(threads).floats()) sum += value * value;
  return sum / static_cast<double>(matrix.rows * matrix.cols);
}

TEST(MoePresets, HaveAsManyWeightsAsTransformersTextModels) {
  EXPECT_EQ(count_weights("qwen3-30b-a3b"), 30'532'122'624);
  EXPECT_EQ(count_weights("qwen-35b-a3b"), 34'660'610'688);
  EXPECT_EQ(count_weights("gpt-oss-20b"), 20'914'757'184);
  EXPECT_EQ(count_weights("gpt-oss-120b"), 116'829'156'672);
}

TEST(MoePresets, GptOssHasOpenAisLayoutAndDistinctExperts) {
  const test::ScratchFolder folder;
  const io::Checkpoint checkpoint = write_small("gpt-oss-20b", Format::mxfp4, folder / "model");
  const std::string stack = "model.layers.0.mlp.experts.down_proj";
  EXPECT_EQ(checkpoint.shape(stack + "_blocks"), (Shape{2, 2880, 90, 16}));
  EXPECT_EQ(checkpoint.shape(stack + "_bias"), (Shape{2, 2880}));
  Context ctx(Options{});
  EXPECT_NE(mean_square(checkpoint.linear(stack, ctx.threads(), {.expert = 0}).matrix, ctx.threads()),
            mean_square(checkpoint.linear(stack, ctx.threads(), {.expert = 1}).matrix, ctx.threads()));
  EXPECT_EQ(models::load_language_model(ctx, checkpoint)->hidden_size(), 2880);
}

TEST(MoePresets, Qwen35HasFp8MixersThatKeepTheSizeOfTheirInput) {
  const test::ScratchFolder folder;
  const io::Checkpoint checkpoint = write_small("qwen-35b-a3b", Format::nvfp4, folder / "model");
  Context ctx(Options{});
  const QuantMatrix mixer =
      checkpoint.linear("model.language_model.layers.0.linear_attn.out_proj", ctx.threads()).matrix;
  EXPECT_EQ(mixer.format, Format::fp8);
  EXPECT_NEAR(mean_square(mixer, ctx.threads()) * static_cast<double>(mixer.cols), 1, 0.02);
  EXPECT_EQ(checkpoint.info("lm_head").format, Format::nvfp4);
  EXPECT_EQ(models::load_language_model(ctx, checkpoint)->hidden_size(), 2048);
}

}  // namespace
}  // namespace halfbyte
