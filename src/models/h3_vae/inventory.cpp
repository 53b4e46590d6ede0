#include "models/h3_vae/inventory.h"

#include <set>
#include <utility>

#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "kernels/vae.h"

namespace halfbyte::models::h3_vae {
namespace {

using Kind = Parameter::Kind;

struct Builder {
  Inventory inventory;

  void add(std::string name, Shape shape, Kind kind) {
    inventory.parameters.push_back({std::move(name), std::move(shape), kind});
  }
  void layer(const std::string& name, const Shape& shape, Kind kind) {
    add(name + ".weight", shape, kind);
    add(name + ".bias", {shape[kind == Kind::transposed ? 1 : 0]}, Kind::bias);
  }
  void linear(const std::string& name, int64_t outputs, int64_t inputs) {
    layer(name, {outputs, inputs}, Kind::matrix);
  }
  void norm(const std::string& name, int64_t width) { layer(name, {width}, Kind::gain); }
  void conv1d(const std::string& name, int64_t outputs, int64_t inputs, int64_t taps) {
    layer(name, {outputs, inputs, taps}, Kind::kernel);
  }
  void conv3d(const std::string& name, int64_t outputs, int64_t inputs, int64_t taps = kVideoTaps) {
    layer(name, {outputs, inputs, taps, taps, taps}, Kind::kernel);
  }
  void snake(const std::string& name, int64_t width) { add(name + ".alpha", {1, width, 1}, Kind::gain); }
  void oversampled_snake(const std::string& name, int64_t width) {
    for (const char* logarithm : {".act.alpha", ".act.beta"}) add(name + logarithm, {width}, Kind::bias);
    for (const char* filter : {".upsample.filter", ".downsample.lowpass.filter"})
      add(name + filter, {1, 1, kResamplingTaps}, Kind::filter);
  }
};

class Checker {
 public:
  Checker(const io::Checkpoint& checkpoint, std::string_view part) : checkpoint_(checkpoint), part_(part) {}

  void check(const Parameter& parameter) {
    const std::string& name = parameter.name;
    const std::string layer = name.substr(0, name.rfind('.'));
    const bool is_kernel = parameter.kind == Kind::kernel || parameter.kind == Kind::transposed;
    if (parameter.kind == Kind::unused) {
      known_.insert(name);
    } else if (parameter.kind == Kind::matrix && checkpoint_.has_layer(layer)) {
      check_shape(name, {checkpoint_.info(layer).rows, checkpoint_.info(layer).cols}, parameter.shape);
      for (const std::string& stored : checkpoint_.stored(layer).tensors()) known_.insert(stored);
    } else if (is_kernel && (checkpoint_.has(name + "_v") || checkpoint_.has(name + "_g"))) {
      Shape lengths(parameter.shape.size(), 1);
      lengths[0] = parameter.shape[0];
      check_floats(name + "_g", lengths);
      check_floats(name + "_v", parameter.shape);
    } else {
      check_floats(name, parameter.shape);
    }
  }

  void refuse_unknown_tensors(std::string_view prefix) const {
    for (const std::string& name : checkpoint_.files().names_under(prefix)) {
      if (known_.contains(name)) continue;
      checkpoint_.files().refuse(name, " is no tensor of H3's ", part_, ". Running without it would not be this model");
    }
  }

 private:
  void check_floats(const std::string& name, const Shape& shape) {
    require(checkpoint_.has(name), checkpoint_.path(), " has no whole ", part_, ": ", name, " is missing");
    const io::TensorEntry& entry = checkpoint_.entry(name);
    check_shape(name, entry.shape, shape);
    if (!io::is_wide_float(entry))
      checkpoint_.files().refuse(name, " is ", entry.type, ", but F32, F16 or BF16 is needed");
    known_.insert(name);
  }

  void check_shape(const std::string& name, const Shape& found, const Shape& needed) const {
    if (found != needed) checkpoint_.files().refuse(name, " is ", found, ", but this ", part_, " needs ", needed);
  }

  const io::Checkpoint& checkpoint_;
  std::string_view part_;
  std::set<std::string> known_;
};

void add_audio_head(Builder& list, const AudioConfig& config) {
  const int64_t width = config.trunk_width, channels = config.latent_channels;
  for (const char* norm : {"pre_block.norm1", "pre_block.norm3"}) list.norm(norm, width);
  for (const char* norm : {"pre_block.norm2", "pre_block.mlp.norm"}) list.norm(norm, channels);
  list.add("pre_block.attn.qkv.weight", {3 * width, width}, Kind::matrix);
  for (const char* bias : {"q_bias", "zero_k_bias", "v_bias"})
    list.add(cat("pre_block.attn.", bias), {width}, Kind::bias);
  list.linear("pre_block.attn.proj", channels, channels);
  list.linear("pre_block.proj", channels, width);
  for (const char* layer : {"pre_block.mlp.w0", "pre_block.mlp.w1"}) list.linear(layer, 2 * channels, channels);
  list.linear("pre_block.mlp.w2", channels, 2 * channels);
  list.conv1d("mean_proj", channels, channels, 1);
  list.add("logs_proj.weight", {channels, channels, 1}, Kind::unused);
  list.add("logs_proj.bias", {channels}, Kind::unused);
}

}  // namespace

void Inventory::check(const io::Checkpoint& checkpoint) const {
  Checker checker(checkpoint, part);
  for (const Parameter& parameter : parameters) checker.check(parameter);
  for (const std::string_view prefix : prefixes) checker.refuse_unknown_tensors(prefix);
}

std::string VideoNames::block(int64_t index) { return cat("decoder.transformer_blocks.", index, "."); }

std::vector<std::string> VideoNames::qkv() const {
  if (is_diffusers) return {"attn.to_q", "attn.to_k", "attn.to_v"};
  return {"attn.to_qkv"};
}

std::string VideoNames::residual_block(int64_t level, int64_t index) const {
  return is_diffusers ? cat("encoder.down_blocks.", level, ".resnets.", index, ".")
                      : cat("encoder.down.", level, ".block.", index, ".");
}

std::string VideoNames::downsampler(int64_t level) const {
  return is_diffusers ? cat("encoder.down_blocks.", level, ".downsamplers.0.conv")
                      : cat("encoder.down.", level, ".downsample.conv");
}

Inventory video_decoder_inventory(const VideoConfig& config, VideoNames names) {
  Builder list{{"video decoder", {"decoder.", "post_quant_conv."}}};
  const int64_t width = config.width();
  list.conv3d("post_quant_conv", config.latent_channels, config.latent_channels, 1);
  list.linear(names.embedder(), width, config.latent_channels);
  list.add("decoder.register_tokens", {1, config.register_tokens, width}, Kind::bias);
  list.add("decoder.mask_token", {1, 1, width}, Kind::unused);
  for (int64_t index = 0; index < config.blocks; ++index) {
    const std::string block = VideoNames::block(index);
    for (const char* norm : {"norm1.weight", "norm2.weight"}) list.add(block + norm, {width}, Kind::gain);
    for (const char* scale : {"scale1", "scale2"}) list.add(block + scale, {width}, Kind::branch_scale);
    for (const std::string& part : names.qkv()) list.linear(block + part, 3 * width / std::ssize(names.qkv()), width);
    list.linear(block + names.out_proj(), width, width);
    list.linear(block + names.fc1(), 2 * config.ffn, width);
    list.linear(block + names.fc2(), width, config.ffn);
  }
  list.norm("decoder.norm_out", width);
  list.linear("decoder.proj_out", config.patch_values(), width);
  return list.inventory;
}

Inventory video_encoder_inventory(const VideoConfig& config, VideoNames names) {
  Builder list{{"video encoder", {"encoder.", "quant_conv."}}};
  int64_t width = config.widths[0];
  list.conv3d("encoder.conv_in", width, kColours);
  for (int64_t level = 0; level < std::ssize(config.widths); ++level) {
    for (int64_t index = 0; index < config.blocks_per_level; ++index) {
      const std::string block = names.residual_block(level, index);
      const int64_t inputs = std::exchange(width, config.widths[level]);
      list.norm(block + "norm1", inputs);
      list.conv3d(block + "conv1", width, inputs);
      list.norm(block + "norm2", width);
      list.conv3d(block + "conv2", width, width);
      if (inputs != width) list.conv3d(block + names.shortcut(), width, inputs, 1);
    }
    if (config.space_strides[level] > 1) list.conv3d(names.downsampler(level), width, width);
  }
  list.norm("encoder.norm_out", width);
  list.conv3d("encoder.conv_out", 2 * config.latent_channels, width);
  list.conv3d("quant_conv", 2 * config.latent_channels, 2 * config.latent_channels, 1);
  return list.inventory;
}

Inventory audio_decoder_inventory(const AudioConfig& config) {
  Builder list{{"audio decoder", {"decoder.", "dec_in_proj."}}};
  int64_t width = config.decoder_width;
  list.conv1d("dec_in_proj", config.trunk_width, config.latent_channels, 1);
  list.conv1d("decoder.conv_pre", width, config.trunk_width, kAudioTaps);
  const int64_t kinds = std::ssize(config.block_taps);
  for (int64_t stage = 0; stage < std::ssize(config.decoder_rates); ++stage) {
    list.layer(cat("decoder.ups.", stage, ".0"), {width, width / 2, config.decoder_taps[stage]}, Kind::transposed);
    width /= 2;
    for (int64_t kind = 0; kind < kinds; ++kind) {
      const std::string block = cat("decoder.resblocks.", stage * kinds + kind);
      for (int64_t i = 0; i < 2 * std::ssize(config.block_dilations[kind]); ++i) {
        list.oversampled_snake(cat(block, ".activations.", i), width);
        list.conv1d(cat(block, ".convs", i % 2 + 1, ".", i / 2), width, width, config.block_taps[kind]);
      }
    }
  }
  list.oversampled_snake("decoder.activation_post", width);
  list.add("decoder.conv_post.weight", {1, width, kAudioTaps}, Kind::kernel);
  return list.inventory;
}

Inventory audio_encoder_inventory(const AudioConfig& config) {
  Builder list{{"audio encoder", {"encoder.", "pre_block.", "mean_proj."}}};
  int64_t width = config.encoder_width, index = 0;
  list.conv1d("encoder.block.0", width, 1, kAudioTaps);
  for (const int64_t stride : config.encoder_strides) {
    const std::string level = cat("encoder.block.", ++index, ".block.");
    for (int64_t unit = 0; unit < kUnitsPerStride; ++unit) {
      list.snake(cat(level, unit, ".block.0"), width);
      list.conv1d(cat(level, unit, ".block.1"), width, width, kAudioTaps);
      list.snake(cat(level, unit, ".block.2"), width);
      list.conv1d(cat(level, unit, ".block.3"), width, width, 1);
    }
    list.snake(cat(level, kUnitsPerStride), width);
    list.conv1d(cat(level, kUnitsPerStride + 1), 2 * width, width, 2 * stride);
    width *= 2;
  }
  list.snake(cat("encoder.block.", index + 1), width);
  list.conv1d(cat("encoder.block.", index + 2), config.trunk_width, width, kTrunkTaps);
  add_audio_head(list, config);
  return list.inventory;
}

int64_t VideoConfig::space_ratio() const { return element_count(space_strides); }
int64_t VideoConfig::time_ratio() const { return element_count(time_strides); }
int64_t VideoConfig::patch_values() const { return kColours * time_ratio() * space_ratio() * space_ratio(); }
int64_t VideoConfig::clip_latents() const { return ceil_div(clip_frames, time_ratio()); }

int64_t VideoConfig::frames_of(int64_t latent_frames) const {
  const int64_t missing_frames = clip_latents() * time_ratio() - clip_frames;
  return latent_frames * time_ratio() - ceil_div(latent_frames, clip_latents()) * missing_frames;
}

int64_t VideoConfig::latents_of(int64_t frames) const {
  return frames == 1 ? 1 : ceil_div(frames, clip_frames) * clip_latents() - dropped_latents;
}

}  // namespace halfbyte::models::h3_vae
