// From pixels to what the vision tower reads. Pictures are u8 [height, width, 3], and all tensors are on the host.
// A piece of a clip is a picture too, but has its `patch_frames` frames on an axis in front.
#pragma once

#include "core/thread_pool.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::models::qwen_vl {

/// A picture in tokens.
struct Grid {
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t tokens() const { return rows * cols; }
};

/// The nearest grid of the picture's proportions whose area the model takes.
Grid grid_of(const VisionConfig& config, const Tensor& picture);

/// `frames`, u8 [count, height, width, 3], resized to the area that the model takes for so many, and cut into pieces.
/// The last frame fills the last piece.
std::vector<Tensor> cut_clip(const VisionConfig& config, const Tensor& frames);

/// Bicubic, with the filter widened when it shrinks, as Pillow resizes.
Tensor resize(const Tensor& picture, int64_t height, int64_t width);

/// One row for each patch, in f32. The patches of one token are neighbours.
struct Patches {
  Tensor pixels;     ///< [patches, 3 * patch_frames * patch * patch], from -1 to 1
  Tensor positions;  ///< [patches, width]: the learned grid, stretched from corner to corner
  Tensor rotation;   ///< a `HeadTransform::rotation`: half of the pairs follow the row, and half the column
};

/// learned_positions: f32 [position_side^2, width]. The rotation is scaled by `amplitude`.
Patches cut_patches(const VisionConfig& config, const Tensor& picture, const Tensor& learned_positions, float amplitude,
                    ThreadPool& threads);

}  // namespace halfbyte::models::qwen_vl
