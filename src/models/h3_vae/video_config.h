#pragma once

#include <cstdint>
#include <vector>

namespace halfbyte::models::h3_vae {

/// The defaults are the released model's.
struct VideoConfig {
  int64_t latent_channels = 24;

  std::vector<int64_t> widths{128, 256, 256, 512, 512, 1024};  ///< of the encoder's levels
  std::vector<int64_t> space_strides{2, 2, 2, 2, 1, 1};
  std::vector<int64_t> time_strides{1, 2, 2, 1, 1, 1};
  int64_t blocks_per_level = 2;
  int64_t norm_groups = 32;
  float group_norm_eps = 1e-6F;

  int64_t blocks = 36;  ///< of the decoder
  int64_t heads = 32;
  int64_t head_dim = 64;
  int64_t ffn = 8192;
  int64_t register_tokens = 4;
  float rope_theta = 100;
  int64_t rope_pairs = 24;  ///< a third for each axis
  float norm_eps = 1e-5F;

  int64_t clip_frames = 17;     ///< frames that are encoded together
  int64_t dropped_latents = 3;  ///< from the end of an encoded video
  /// In pixels. Positions are relative to a tile, so these are part of the model and no memory option.
  int64_t tile_size = 256;
  int64_t tile_overlap = 64;

  /// The VAE's own latents are `normalised * latents_std + latents_mean`.
  std::vector<float> latents_mean{};
  std::vector<float> latents_std{};

  int64_t width() const { return heads * head_dim; }
  /// Pixels to a latent along a side, and frames to a latent.
  int64_t space_ratio() const;
  int64_t time_ratio() const;
  /// The values that the decoder gives for one latent position.
  int64_t patch_values() const;
  /// A clip's latents. Its first stands for fewer frames than the others if `time_ratio` does not divide the clip.
  int64_t clip_latents() const;
  /// The frames that decoding gives: 17n + 5 for 5n + 2 latents.
  int64_t frames_of(int64_t latent_frames) const;
  /// The latents that encoding gives: 5n + 2 for 17n + 5 frames, and one for one.
  int64_t latents_of(int64_t frames) const;
};

}  // namespace halfbyte::models::h3_vae
