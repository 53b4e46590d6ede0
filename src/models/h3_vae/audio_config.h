#pragma once

#include <cstdint>
#include <vector>

namespace halfbyte::models::h3_vae {

/// The defaults are the released model's.
struct AudioConfig {
  int64_t sample_rate = 32000;
  int64_t latent_channels = 32;
  int64_t trunk_width = 2048;  ///< of the encoder's output and the decoder's input

  int64_t encoder_width = 64;  ///< doubles at each stride
  std::vector<int64_t> encoder_strides{2, 4, 4, 5, 5};
  int64_t heads = 8;

  int64_t decoder_width = 1024;  ///< halves at each stage
  std::vector<int64_t> decoder_rates{5, 5, 2, 2, 2, 2, 2};
  std::vector<int64_t> decoder_taps{9, 9, 4, 4, 4, 4, 4};
  /// For each of a stage's parallel blocks.
  std::vector<int64_t> block_taps{3, 7, 11};
  std::vector<std::vector<int64_t>> block_dilations{{1, 3, 5}, {1, 3, 5}, {1, 3, 5}};

  /// The VAE's own latents are `normalised * latents_std + latents_mean`.
  std::vector<float> latents_mean{};
  std::vector<float> latents_std{};

  /// Samples to a latent.
  int64_t hop() const;
};

}  // namespace halfbyte::models::h3_vae
