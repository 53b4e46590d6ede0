#include "models/h3_vae/video_vae.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <utility>

#include "io/tensor_files.h"
#include "models/h3_vae/inventory.h"
#include "models/h3_vae/reading.h"
#include "ops/attention.h"

namespace halfbyte::models::h3_vae {
namespace {

constexpr size_t kMostLevels = 8;
constexpr int64_t kMostBlocks = 1024;

bool has_under(const io::Checkpoint& checkpoint, const std::string& prefix) {
  return !checkpoint.files().names_under(prefix).empty();
}

Settings settings_of(const io::Checkpoint& checkpoint) {
  Settings settings(checkpoint, "minimax_h3_video_vae");
  settings.add(settings.find({"source_config"}));
  settings.add(settings.find({"vit_decoder_kwargs"}));
  // The original layout has the statistics and the tiling one folder above the weights.
  if (std::filesystem::absolute(checkpoint.folder() + "/").lexically_normal().parent_path().filename() == "source")
    settings.add(settings.file("../config.json"));
  return settings;
}

void read_encoder(const Settings& settings, const io::Checkpoint& checkpoint, VideoNames names, VideoConfig& config) {
  settings.read({"spatial_downsample_factors", "space_down"}, config.space_strides);
  settings.read({"temporal_downsample_factors", "time_down"}, config.time_strides);
  config.widths.resize(config.space_strides.size(), config.widths.back());
  for (int64_t level = 0; level < std::ssize(config.widths); ++level)
    settings.measure(names.residual_block(level, 0) + "conv1.weight", 0, config.widths[level]);
  for (int64_t index = 0; has_under(checkpoint, names.residual_block(0, index)); ++index)
    config.blocks_per_level = index + 1;
  settings.read({"block_out_channels"}, config.widths);
  settings.read({"layers_per_block", "num_res_blocks"}, config.blocks_per_level);
  settings.read({"norm_num_groups"}, config.norm_groups);
  settings.read({"norm_eps"}, config.group_norm_eps);
  const Json& padding = settings.find({"spatial_padding_mode", "padding_mode"});
  require(padding.string_or("reflect") == "reflect", padding.where(), " is '", padding.string_or(""),
          "', but only 'reflect' is supported");

  const size_t levels = config.widths.size();
  bool is_supported =
      levels <= kMostLevels && config.space_strides.size() == levels && config.time_strides.size() == levels;
  for (size_t level = 0; is_supported && level < levels; ++level)
    is_supported = config.space_strides[level] <= 2 && config.time_strides[level] <= config.space_strides[level];
  require(is_supported, checkpoint.path(), ": levels of the widths ", config.widths, " with the strides ",
          config.space_strides, " in space and ", config.time_strides,
          " in time are not supported. Each level needs a stride of 1 or 2 in space, and no larger one in time");
}

void read_decoder(const Settings& settings, const io::Checkpoint& checkpoint, VideoNames names, VideoConfig& config) {
  int64_t width = config.width();
  settings.measure(names.embedder() + ".weight", 0, width);
  settings.measure(names.embedder() + ".weight", 1, config.latent_channels);
  settings.measure("decoder.register_tokens", 1, config.register_tokens);
  settings.measure(VideoNames::block(0) + names.fc2() + ".weight", 1, config.ffn);
  for (int64_t index = 0; has_under(checkpoint, VideoNames::block(index)); ++index) config.blocks = index + 1;
  settings.read({"latent_channels", "z_channels"}, config.latent_channels);
  settings.read({"decoder_num_layers", "num_layers"}, config.blocks);
  settings.read({"decoder_attention_head_dim", "dim_head"}, config.head_dim);
  config.heads = std::max<int64_t>(1, width / config.head_dim);
  settings.read({"decoder_num_attention_heads", "heads"}, config.heads);
  settings.read({"decoder_norm_eps"}, config.norm_eps);
  settings.read({"decoder_rope_theta", "rope_theta"}, config.rope_theta);
  const double share = settings.find({"decoder_rope_dim_ratio", "rope_dim_ratio"}).number_or(0.75);
  const auto turned = static_cast<int64_t>(static_cast<double>(config.head_dim) * std::clamp(share, 0.0, 2.0));
  require(turned > 0 && turned % 6 == 0 && turned <= config.head_dim && config.head_dim <= ops::kMaxHeadDim,
          checkpoint.path(), ": RoPE on ", share, " of a head of ", config.head_dim,
          " does not give three axes a whole number of pairs each");
  config.rope_pairs = turned / 2;
  require(config.blocks <= kMostBlocks && config.blocks_per_level <= kMostBlocks, checkpoint.path(),
          ": its config promises more than ", kMostBlocks, " blocks");
}

void read_clips(const Settings& settings, VideoConfig& config) {
  settings.read({"clip_length", "vae_clip_length"}, config.clip_frames);
  const Json& dropped = settings.find({"token_drop", "vae_token_drop"});
  config.dropped_latents = dropped.integer_or(config.dropped_latents);
  require(config.dropped_latents >= 0 && config.dropped_latents < config.clip_latents(),
          dropped.is_null() ? "token_drop" : dropped.where(), " is ", config.dropped_latents, ", but a clip has only ",
          config.clip_latents(), " latents");
}

/// MiniMax's own class has switches that change the maths but no tensor. Only the released positions are supported.
void refuse_other_switches(const Settings& settings) {
  const Json::Object released{
      {"causal_encoder", true},     {"causal_decoder", false},       {"t_causal", false},
      {"use_t_isolated_gn", true},  {"pixel_norm_type", "imagenet"}, {"padding_mode_t", "constant"},
      {"norm_type", "rms_norm"},    {"qk_norm_type", "rms_norm"},    {"ffn_activation_fn", "silu"},
      {"vae_encoder_tiling", true}, {"vae_decoder_tiling", true}};
  for (const auto& [key, value] : released) {
    const Json& found = settings.find({key});
    Json declared = value.is_bool() && found.is_number() ? Json(found.number() != 0) : found;
    if (found.is_string() && found.string() == "zeros") declared = "constant";
    require(found.is_null() || declared.dump() == value.dump(), found.where(), " is ", found.dump(), ", but only ",
            value.dump(), " is supported");
  }
}

void refuse_variants(const Settings& settings, const io::Checkpoint& checkpoint, const VideoConfig& config) {
  int64_t values = config.patch_values();
  settings.measure("decoder.proj_out.weight", 0, values);
  std::string_view variant;
  if (values == 4 * config.patch_values()) variant = "upscaling (decoder.proj_out gives 12 channels)";
  if (config.time_ratio() > 1 && values * config.time_ratio() == config.patch_values())
    variant = "single-image (decoder.proj_out gives one frame a latent)";
  if (has_under(checkpoint, "decoder.blocks.")) variant = "windowed (it has decoder.blocks)";
  require(variant.empty(), checkpoint.path(), " is the ", variant,
          " variant of H3's video VAE, which is not supported. Use MiniMax's own");
}

/// `function(channel, index)` for each element of the first half of `moments`, which is then normalised.
template <class Function>
Tensor normalized_latents(const VideoConfig& config, const Tensor& moments, const Function& function) {
  HB_ASSERT(moments.rank() == 4 && moments.rows() == 2 * config.latent_channels && moments.dtype() == DType::f32);
  Tensor latents = moments.slice_rows(0, config.latent_channels).clone();
  for (int64_t channel = 0; channel < latents.rows(); ++channel) {
    for (int64_t i = 0; i < latents.cols(); ++i)
      latents.row<float>(channel)[i] =
          (function(channel, i) - config.latents_mean[channel]) / config.latents_std[channel];
  }
  return latents;
}

}  // namespace

bool is_video_vae(const io::Checkpoint& checkpoint) {
  const std::string block = VideoNames::block(0);
  return checkpoint.has(block + "attn.to_qkv.weight") || checkpoint.has(block + "attn.to_q.weight") ||
         (checkpoint.has("decoder.x_embedder.weight") && checkpoint.has("post_quant_conv.weight"));
}

VideoVae::VideoVae(io::Checkpoint checkpoint)
    : checkpoint_(std::move(checkpoint)),
      has_diffusers_names_(checkpoint_.has(VideoNames::block(0) + "attn.to_q.weight")) {
  require(is_video_vae(checkpoint_), checkpoint_.path(), " is not H3's video VAE: it has no ", VideoNames::block(0),
          "attn.to_qkv or to_q");
  const Settings settings = settings_of(checkpoint_);
  read_encoder(settings, checkpoint_, {has_diffusers_names_}, config_);
  refuse_variants(settings, checkpoint_, config_);
  refuse_other_switches(settings);
  read_decoder(settings, checkpoint_, {has_diffusers_names_}, config_);
  read_clips(settings, config_);
  settings.read_statistics(config_.latent_channels, config_.latents_mean, config_.latents_std);
  settings.read({"vae_tile_size"}, config_.tile_size);
  settings.read({"vae_tile_overlap_min"}, config_.tile_overlap);
  set_tiling(config_.tile_size, config_.tile_overlap);
}

VideoVae VideoVae::open(const std::string& path) {
  return VideoVae(io::Checkpoint(io::path_exists(path + "/source") ? path + "/source" : path));
}

void VideoVae::set_tiling(int64_t tile_size, int64_t tile_overlap) {
  const int64_t ratio = config_.space_ratio();
  require(0 < tile_overlap && tile_overlap < tile_size && tile_size % ratio == 0 && tile_overlap % ratio == 0,
          checkpoint_.path(), ": tiles of ", tile_size, " pixels cannot overlap by ", tile_overlap,
          ". Both must be positive multiples of ", ratio, ", and the overlap the smaller");
  config_.tile_size = tile_size;
  config_.tile_overlap = tile_overlap;
}

void VideoVae::check_decoder() const { video_decoder_inventory(config_, {has_diffusers_names_}).check(checkpoint_); }

void VideoVae::check_encoder() const {
  video_encoder_inventory(config_, {has_diffusers_names_}).check(checkpoint_);
  for (const int64_t width : config_.widths) {
    require(width % config_.norm_groups == 0, checkpoint_.path(), ": the encoder's ", width, " channels do not form ",
            config_.norm_groups, " groups");
  }
}

Tensor mean_latents(const VideoConfig& config, const Tensor& moments) {
  return normalized_latents(config, moments,
                            [&](int64_t channel, int64_t i) { return moments.row<float>(channel)[i]; });
}

Tensor sampled_latents(const VideoConfig& config, const Tensor& moments, const Tensor& noise) {
  require(2 * noise.size() == moments.size(), "noise of the shape ", noise.shape(), " does not fit the moments ",
          moments.shape());
  const Tensor draws = finite_input(noise, "the noise");
  return normalized_latents(config, moments, [&](int64_t channel, int64_t i) {
    const float log_variance = std::clamp(moments.row<float>(config.latent_channels + channel)[i], -30.0F, 20.0F);
    const float draw = draws.data<float>()[channel * moments.cols() + i];
    return decode_f16(encode_f16(moments.row<float>(channel)[i] + std::exp(log_variance / 2) * draw));
  });
}

}  // namespace halfbyte::models::h3_vae
