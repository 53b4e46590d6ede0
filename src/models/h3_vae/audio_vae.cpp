#include "models/h3_vae/audio_vae.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "models/h3_vae/inventory.h"
#include "models/h3_vae/reading.h"
#include "ops/attention.h"

namespace halfbyte::models::h3_vae {
namespace {

constexpr size_t kMostStages = 16;
constexpr int64_t kLongestHop = int64_t{1} << 20;

Settings settings_of(const io::Checkpoint& checkpoint) {
  Settings settings(checkpoint, "minimax_h3_audio_vae");
  settings.add(settings.find({"kwargs"}));
  settings.add(settings.file("metadata.json")["metadata"]["kwargs"]);
  return settings;
}

void read_sizes(const Settings& settings, AudioConfig& config) {
  settings.read({"sampling_rate", "sample_rate"}, config.sample_rate);
  settings.read({"encoder_rates"}, config.encoder_strides);
  settings.read({"decoder_rates"}, config.decoder_rates);
  settings.read({"num_attention_heads"}, config.heads);
  settings.measure("dec_in_proj.weight", 0, config.trunk_width);
  settings.measure("dec_in_proj.weight", 1, config.latent_channels);
  settings.measure("encoder.block.0.weight", 0, config.encoder_width);
  settings.measure("decoder.conv_pre.weight", 0, config.decoder_width);
  config.decoder_taps.resize(config.decoder_rates.size());
  for (size_t stage = 0; stage < config.decoder_taps.size(); ++stage) {
    config.decoder_taps[stage] = 2 * config.decoder_rates[stage] - config.decoder_rates[stage] % 2;
    settings.measure(cat("decoder.ups.", stage, ".0.weight"), 2, config.decoder_taps[stage]);
  }
  settings.read({"resblock_kernel_sizes"}, config.block_taps);
  if (const Json& lists = settings.find({"resblock_dilation_sizes"}); !lists.is_null()) {
    config.block_dilations.clear();
    for (const Json& list : lists.array()) config.block_dilations.push_back(Settings::sizes(list));
  }
}

void check_sizes(const AudioConfig& config, const std::string& path) {
  require(config.decoder_rates.size() <= kMostStages && config.encoder_strides.size() <= kMostStages &&
              config.hop() <= kLongestHop && element_count(config.encoder_strides) == config.hop(),
          path, ": the decoder's rates ", config.decoder_rates, " do not undo the encoder's ", config.encoder_strides);
  require(std::ranges::min(config.encoder_strides) > 1, path, ": the encoder's rates ", config.encoder_strides,
          " must each be 2 or more");
  for (size_t stage = 0; stage < config.decoder_rates.size(); ++stage) {
    const int64_t taps = config.decoder_taps[stage], rate = config.decoder_rates[stage];
    require(taps >= rate && (taps - rate) % 2 == 0, path, ": decoder.ups.", stage, ".0 has ", taps,
            " taps, which cannot multiply a length by its rate of ", rate);
  }
  const bool are_odd = std::ranges::all_of(config.block_taps, [](int64_t taps) { return taps % 2 == 1; });
  require(are_odd && config.block_dilations.size() == config.block_taps.size(), path, ": resblock_kernel_sizes is ",
          config.block_taps, ", but each size must be odd and have its list of dilations");
}

}  // namespace

int64_t AudioConfig::hop() const { return element_count(decoder_rates); }

bool is_audio_vae(const io::Checkpoint& checkpoint) {
  return checkpoint.has("pre_block.attn.zero_k_bias") ||
         (checkpoint.has("dec_in_proj.weight") && checkpoint.has("decoder.activation_post.act.alpha"));
}

AudioVae::AudioVae(io::Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {
  require(is_audio_vae(checkpoint_), checkpoint_.path(),
          " is not H3's audio VAE: it has neither pre_block nor dec_in_proj");
  const Settings settings = settings_of(checkpoint_);
  read_sizes(settings, config_);
  check_sizes(config_, checkpoint_.path());
  settings.read_statistics(config_.latent_channels, config_.latents_mean, config_.latents_std);
}

void AudioVae::check_decoder() const { audio_decoder_inventory(config_).check(checkpoint_); }

void AudioVae::check_encoder() const {
  audio_encoder_inventory(config_).check(checkpoint_);
  require(config_.trunk_width % config_.heads == 0 && config_.trunk_width / config_.heads <= ops::kMaxHeadDim,
          checkpoint_.path(), ": ", config_.trunk_width, " channels do not form ", config_.heads, " heads of at most ",
          ops::kMaxHeadDim);
}

}  // namespace halfbyte::models::h3_vae
