// The tensors that each half of each VAE is made of.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "models/h3_vae/audio_config.h"
#include "models/h3_vae/video_config.h"

namespace halfbyte::models::h3_vae {

struct Parameter {
  enum class Kind : uint8_t {
    matrix,      ///< of a linear layer; it may be quantised
    kernel,      ///< of a convolution; it may be stored as `_g` and `_v`
    transposed,  ///< likewise, with the inputs first
    bias,
    gain,
    branch_scale,
    filter,
    unused,  ///< it may be absent
  };

  std::string name;
  Shape shape;
  Kind kind;
};

struct Inventory {
  std::string_view part;                   ///< such as "video decoder", for messages
  std::vector<std::string_view> prefixes;  ///< of all its names
  std::vector<Parameter> parameters{};

  /// Throws, naming it, for a tensor that is missing or misshapen, or that is under a prefix and is not listed.
  void check(const io::Checkpoint& checkpoint) const;
};

/// The names that differ between the video VAE's layouts.
struct VideoNames {
  bool is_diffusers;

  std::string embedder() const { return is_diffusers ? "decoder.proj_in" : "decoder.x_embedder"; }
  static std::string block(int64_t index);
  /// These follow `block`. One fused layer has the rows of q, k and v for each head in turn.
  std::vector<std::string> qkv() const;
  std::string out_proj() const { return is_diffusers ? "attn.to_out.0" : "attn.to_out"; }
  /// Its rows are [value; gate] in diffusers, and otherwise [gate; value].
  std::string fc1() const { return is_diffusers ? "ff.net.0.proj" : "ff.w1"; }
  std::string fc2() const { return is_diffusers ? "ff.net.2" : "ff.w2"; }

  std::string residual_block(int64_t level, int64_t index) const;
  std::string shortcut() const { return is_diffusers ? "conv_shortcut" : "nin_shortcut"; }
  std::string downsampler(int64_t level) const;
};

constexpr int64_t kColours = 3;
constexpr int64_t kVideoTaps = 3;  ///< along each axis
constexpr int64_t kAudioTaps = 7;  ///< of the convolutions that no config describes
constexpr int64_t kTrunkTaps = 3;
constexpr int64_t kUnitsPerStride = 3;

Inventory video_decoder_inventory(const VideoConfig& config, VideoNames names);
Inventory video_encoder_inventory(const VideoConfig& config, VideoNames names);
Inventory audio_decoder_inventory(const AudioConfig& config);
Inventory audio_encoder_inventory(const AudioConfig& config);

}  // namespace halfbyte::models::h3_vae
