#include "models/h3_vae/presets.h"

#include <cmath>
#include <numbers>

#include "kernels/vae.h"
#include "models/h3_vae/inventory.h"

namespace halfbyte::models::h3_vae {
namespace {

using Kind = Parameter::Kind;

/// A low-pass filter for half the band: a sinc under a Hann window, with a sum of 1.
Tensor half_band_filter() {
  std::vector<float> taps;
  float sum = 0;
  for (int tap = 0; tap < kResamplingTaps; ++tap) {
    const float angle = std::numbers::pi_v<float> * (static_cast<float>(tap) + (1 - kResamplingTaps) / 2.0F) / 2;
    sum += taps.emplace_back(std::sin(angle) / angle * (1 + std::cos(4 * angle / kResamplingTaps)));
  }
  for (float& tap : taps) tap /= sum;
  return Tensor::from(taps);
}

/// How much a layer enlarges its input. Audio has no norms, so its residual branches are weak and its last layer
/// keeps the samples inside their range.
float gain_of(const std::string& name) {
  if (name == "decoder.conv_post.weight") return 0.05F;
  const bool ends_branch = name.find(".convs2.") != std::string::npos || name.ends_with(".block.3.weight");
  return ends_branch ? 0.3F : 1;
}

nn::RandomInit random_init(const Parameter& parameter, DType dtype) {
  const Shape& shape = parameter.shape;
  const Kind kind = parameter.kind;
  const auto weights = [&](int64_t inputs) {
    return nn::RandomInit{0, gain_of(parameter.name) / std::sqrt(static_cast<float>(inputs)), dtype};
  };
  if (kind == Kind::matrix || kind == Kind::kernel) return weights(element_count(shape) / shape[0]);
  if (kind == Kind::transposed) return weights(2 * shape[0]);  // about two taps reach each output
  if (kind == Kind::filter) return {.dtype = dtype, .values = half_band_filter()};
  return {kind == Kind::gain ? 1.0F : kind == Kind::branch_scale ? 0.3F : 0.0F, 0.05F, dtype};
}

SynthModel describe_vae(const Inventory& decoder, const Inventory& encoder, int64_t channels, DType dtype) {
  SynthModel model{.dialect = io::Dialect::comfy};
  for (const Inventory* half : {&decoder, &encoder}) {
    for (const Parameter& parameter : half->parameters)
      model.tensors.push_back(nn::parameter(parameter.name, parameter.shape, random_init(parameter, dtype)));
  }
  model.tensors.push_back(nn::parameter("latents_mean", {channels}, {0, 0.2F, dtype}));
  model.tensors.push_back(nn::parameter("latents_std", {channels}, {1, 0.1F, dtype}));
  return model;
}

}  // namespace

VideoConfig tiny_video_vae() {
  return {.widths = {32, 32, 32, 32, 32, 64}, .blocks_per_level = 1, .blocks = 2, .heads = 2, .ffn = 256};
}

AudioConfig tiny_audio_vae() { return {.trunk_width = 64, .encoder_width = 2, .decoder_width = 128}; }

SynthModel describe_video_vae(const VideoConfig& config) {
  const VideoNames names{.is_diffusers = false};
  return describe_vae(video_decoder_inventory(config, names), video_encoder_inventory(config, names),
                      config.latent_channels, DType::f16);
}

SynthModel describe_audio_vae(const AudioConfig& config) {
  return describe_vae(audio_decoder_inventory(config), audio_encoder_inventory(config), config.latent_channels,
                      DType::f32);
}

}  // namespace halfbyte::models::h3_vae
