#include "models/h3_vae/tiles.h"

#include <algorithm>

#include "core/scalar.h"
#include "core/transfer.h"

namespace halfbyte::models::h3_vae {
namespace {

std::vector<int32_t> starts_along(int64_t length, int64_t tile, int64_t least_overlap) {
  std::vector<int32_t> starts{0};
  if (length <= tile) return starts;
  const int64_t step = tile - least_overlap, steps = ceil_div(length - tile, step);
  const int64_t spare = tile + steps * step - length;
  for (int64_t i = 0; i < steps; ++i)
    starts.push_back(static_cast<int32_t>(starts.back() + step - spare / steps - (i < spare % steps ? 1 : 0)));
  return starts;
}

}  // namespace

Tiles::Tiles(const VideoConfig& config, int64_t picture_height, int64_t picture_width)
    : height(std::min(picture_height, config.tile_size / config.space_ratio())),
      width(std::min(picture_width, config.tile_size / config.space_ratio())),
      tops(starts_along(picture_height, height, config.tile_overlap / config.space_ratio())),
      lefts(starts_along(picture_width, width, config.tile_overlap / config.space_ratio())) {}

int64_t Tiles::batch(int64_t most) const { return ceil_div(count(), ceil_div(count(), std::max<int64_t>(most, 1))); }

TileGrid Tiles::grid(Context& ctx, int64_t rows_per_tile, int64_t patch_frames, int64_t patch_side) const {
  return {upload(ctx, Tensor::from(tops)),
          upload(ctx, Tensor::from(lefts)),
          height,
          width,
          rows_per_tile,
          patch_frames,
          patch_side};
}

}  // namespace halfbyte::models::h3_vae
