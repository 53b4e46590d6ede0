#pragma once

#include <cstdint>

namespace halfbyte::models::h3 {

/// Vectors that AdaLN gives a block for one row: shift, scale and gate for attention, then for the MLP.
constexpr int64_t kBlockVectors = 6;
/// Video, text and audio: each has its own AdaLN vectors at every timestep.
constexpr int64_t kTags = 3;
/// A video row is a patch of 2 x 2 latent pixels.
constexpr int64_t kPatch = 2;

/// The sizes of a denoiser. The defaults are those of the released model, pruned.
struct Config {
  int64_t hidden = 5376;
  int64_t blocks = 50;
  int64_t refiner_blocks = 2;
  int64_t heads = 56;
  int64_t head_dim = 128;
  int64_t ffn = 14336;
  int64_t video_channels = 24;
  int64_t audio_channels = 32;
  int64_t text_width = 5120;
  int64_t rope_frequencies = 16;
  int64_t time_width = 8;          ///< of AdaLN's input
  int64_t time_table_rows = 1025;  ///< 0 unless pruned
  int64_t sinusoid_width = 0;      ///< 0 if pruned
  int64_t time_hidden = 0;         ///< 0 if pruned
  float norm_eps = 1e-5F;
  float qk_norm_eps = 1e-5F;
  float final_norm_eps = 1e-5F;
  double rope_base = 10000;
  bool has_gates = false;    ///< FastH3's, for the coarse branch of VSA
  int64_t basis_inputs = 0;  ///< the time embedder's outputs, if `kTimeBasis` projects them to `time_width`

  /// In a pruned model a table over time stands for the time embedder, and AdaLN's input is a few coordinates.
  bool is_pruned() const { return time_table_rows > 0; }
  int64_t inner() const { return heads * head_dim; }
  int64_t video_row_width() const { return video_channels * kPatch * kPatch; }
  int64_t adaln_width() const { return kTags * kBlockVectors * hidden; }
};

}  // namespace halfbyte::models::h3
