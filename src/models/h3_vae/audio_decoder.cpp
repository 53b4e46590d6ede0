// BigVGAN. Each stage raises the rate and halves the width, and then takes the mean of a few residual blocks.
#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/transfer.h"
#include "models/h3_vae/audio_layers.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/reading.h"
#include "ops/vae.h"

namespace halfbyte::models::h3_vae {
namespace {

// A stage's input and mean, a block's stream, and a layer's input, result and doubled rate; with one more for gaps.
int64_t work_bytes(const AudioConfig& config, int64_t latents) {
  int64_t length = 1, width = config.decoder_width, largest = std::max(config.trunk_width, width);
  for (const int64_t rate : config.decoder_rates) largest = std::max(largest, (length *= rate) * (width /= 2));
  return AudioLayers::bytes(audio_decoder_inventory(config), 9 * largest * latents);
}

/// [tracks * T, channels], not normalised.
Tensor latent_rows(const AudioConfig& config, const Tensor& latents) {
  const int64_t channels = config.latent_channels;
  require(latents.rank() == 3 && latents.dim(1) == channels && latents.size() > 0, "the audio latents are ",
          latents.shape(), ", but this VAE needs [tracks, ", channels, ", length]");
  const Tensor rows = transposed_items(finite_input(latents, "the audio latents"));
  auto* values = rows.data<float>();
  for (int64_t i = 0; i < rows.size(); ++i)
    values[i] = values[i] * config.latents_std[i % channels] + config.latents_mean[i % channels];
  return rows.reshape({rows.size() / channels, channels});
}

class Stage {
 public:
  Stage(Context& ctx, const AudioLayers& layers, const AudioConfig& config, int64_t index, const nn::Probe& probe)
      : ctx_(ctx), layers_(layers), config_(config), index_(index), probe_(probe) {}

  Tensor forward(const Tensor& input) const {
    const Tensor x =
        show("up.", layers_.upsample(cat("decoder.ups.", index_, ".0"), input, config_.decoder_rates[index_]));
    const int64_t kinds = std::ssize(config_.block_taps);
    const Tensor shares = upload(ctx_, Tensor::from(std::vector<float>(x.cols(), 1.0F / static_cast<float>(kinds))));
    const Tensor mean = ctx_.empty(x.shape(), DType::f32);
    ctx_.fill_zero(mean);
    for (int64_t kind = 0; kind < kinds; ++kind) ops::update_stream(ctx_, mean, {block(kind, x), shares});
    return show("stage.", mean);
  }

 private:
  Tensor show(const char* stage, const Tensor& x) const { return probe_(ctx_, cat(stage, index_), x); }

  Tensor block(int64_t kind, Tensor x) const {
    const std::string name = cat("decoder.resblocks.", index_ * std::ssize(config_.block_taps) + kind);
    const std::vector<int64_t>& dilations = config_.block_dilations[kind];
    for (int64_t i = 0; i < std::ssize(dilations); ++i) {
      Tensor h = layers_.oversampled_snake(cat(name, ".activations.", 2 * i), x);
      if (kind == 0 && i == 0) h = show("act.", h);
      h = layers_.convolve(cat(name, ".convs1.", i), h, dilations[i]);
      h = layers_.oversampled_snake(cat(name, ".activations.", 2 * i + 1), h);
      x = layers_.convolve(cat(name, ".convs2.", i), h, 1, x);
    }
    return x;
  }

  Context& ctx_;
  const AudioLayers& layers_;
  const AudioConfig& config_;
  int64_t index_;
  const nn::Probe& probe_;
};

}  // namespace

int64_t AudioVae::decoder_bytes(int64_t latent_frames) const { return work_bytes(config_, 2 * latent_frames); }

Tensor AudioVae::decode(Context& ctx, const Tensor& latents, const Progress& progress, const nn::Probe& probe) const {
  check_decoder();
  const Tensor rows = latent_rows(config_, latents);
  ctx.arena().reserve(work_bytes(config_, rows.rows()));
  const AudioLayers layers(ctx, checkpoint_, latents.rows());
  Tensor x = layers.convolve("dec_in_proj", upload(ctx, rows));
  x = probe(ctx, "conv_pre", layers.convolve("decoder.conv_pre", x));
  const int64_t stages = std::ssize(config_.decoder_rates);
  for (int64_t index = 0; index < stages; ++index) {
    x = Stage(ctx, layers, config_, index, probe).forward(x);
    if (progress) progress(index + 1, stages);
  }
  x = layers.convolve("decoder.conv_post", layers.oversampled_snake("decoder.activation_post", x));
  Tensor waveform = ctx.download(x).reshape({latents.rows(), x.rows() / latents.rows()});
  auto* samples = waveform.data<float>();
  std::transform(samples, samples + waveform.size(), samples,
                 [](float sample) { return std::clamp(sample, -1.0F, 1.0F); });
  return waveform;
}

}  // namespace halfbyte::models::h3_vae
