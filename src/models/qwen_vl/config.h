// Qwen3-VL as H3 uses it: a vision tower, and the first layers of a Qwen3 language model.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "models/qwen/config.h"
#include "nn/tensor_table.h"

namespace halfbyte::models::qwen_vl {

/// H3 is conditioned on the residual stream after this many layers.
constexpr int64_t kConditioningLayers = 50;

struct VisionConfig {
  int64_t blocks = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t ffn = 0;
  int64_t patch = 0;               ///< pixels along a side
  int64_t patch_frames = 0;        ///< a picture fills them all
  int64_t merge = 0;               ///< patches along a side of one token
  int64_t position_side = 0;       ///< of the grid of learned positions
  std::vector<int64_t> deepstack;  ///< the blocks whose outputs join the first language layers'
  int64_t least_pixels = 0;        ///< a picture outside these two is resized
  int64_t most_pixels = 0;
  int64_t least_clip_pixels = 4096;  ///< likewise for all the frames of a clip together
  int64_t most_clip_pixels = 25'165'824;
  /// The tower sees (level / full_scale - mean) / std, by colour.
  float full_scale = 255;
  std::array<float, 3> pixel_mean{0.5F, 0.5F, 0.5F};
  std::array<float, 3> pixel_std{0.5F, 0.5F, 0.5F};

  int64_t head_dim() const { return width / heads; }
  int64_t token_side() const { return patch * merge; }
  int64_t merged_width() const { return width * merge * merge; }
};

struct Config {
  qwen::Config text;  ///< with only the layers that run
  /// Of each head's pairs, how many follow time, height and width. The three are interleaved.
  std::array<int64_t, 3> rope_sections{};
  int32_t picture_token = 0;
  int32_t clip_token = 0;
  int32_t picture_start_token = 0;
  int32_t picture_end_token = 0;
  VisionConfig vision;
  std::string text_root;    ///< before "embed_tokens" and "layers."
  std::string vision_root;  ///< before "blocks."

  /// `config` is a Qwen3-VL's config.json, and `preprocessor` its preprocessor_config.json or null.
  static Config read(const Json& config, const Json& preprocessor = {});
  /// From the configs beside the weights. ComfyUI's files have none, and take the released model's.
  static Config of(const io::Checkpoint& checkpoint);
};

/// The image processor's settings, from a pipeline's `processor` folder or else from beside the weights; or null.
Json read_preprocessor(const io::Checkpoint& checkpoint);

/// The config.json of H3's encoder, cut to `layers`.
Json released_config(int64_t layers = kConditioningLayers);

/// True for the keys of a Qwen3-VL model of any size.
bool is_encoder(const io::Checkpoint& checkpoint);

/// False for a tensor that encoding never reads, so that a download can leave its shard out.
bool reads_tensor(std::string_view name, bool with_pictures);

/// Qwen's tensors up to the embedding, which is the last.
nn::TensorTable text_tensors(const Config& config);
/// Their names lack `vision_root`.
nn::TensorTable vision_tensors(const Config& config);

}  // namespace halfbyte::models::qwen_vl
