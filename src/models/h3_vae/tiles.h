#pragma once

#include <vector>

#include "kernels/vae.h"
#include "models/h3_vae/video_config.h"

namespace halfbyte::models::h3_vae {

/// The tiles of one picture, row by row. Sizes are in latents.
struct Tiles {
  /// The fewest tiles that overlap enough. What they have to spare goes to the overlaps in turn, from the first.
  Tiles(const VideoConfig& config, int64_t picture_height, int64_t picture_width);

  int64_t count() const { return std::ssize(tops) * std::ssize(lefts); }
  int64_t top(int64_t tile) const { return tops[tile / std::ssize(lefts)]; }
  int64_t left(int64_t tile) const { return lefts[tile % std::ssize(lefts)]; }
  /// The size of the fewest even batches that have at most `most` tiles, or one.
  int64_t batch(int64_t most) const;
  TileGrid grid(Context& ctx, int64_t rows_per_tile, int64_t patch_frames = 1, int64_t patch_side = 1) const;

  int64_t height;
  int64_t width;
  std::vector<int32_t> tops;
  std::vector<int32_t> lefts;
};

/// The encoder takes, and the decoder gives, RGB in these units.
constexpr PixelScale kPixelScale{{0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};

}  // namespace halfbyte::models::h3_vae
