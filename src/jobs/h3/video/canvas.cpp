#include "jobs/h3/video/canvas.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::jobs {

Canvas choose_canvas(std::optional<int64_t> width, std::optional<int64_t> height, Canvas like, const CanvasRule& rule) {
  constexpr double kWidestRatio = 4;
  if (width && height) return {*width, *height};
  const double ratio = static_cast<double>(like.width) / static_cast<double>(like.height);
  require(ratio >= 1 / kWidestRatio && ratio <= kWidestRatio, "a keyframe of ", like.width, "x", like.height,
          " is outside H3's proportions, 1:4 to 4:1. Crop it, or give --width and --height to stretch it");
  const auto on_grid = [grid = static_cast<double>(rule.grid)](double pixels) {
    return static_cast<int64_t>(std::max(1.0, std::nearbyint(pixels / grid)) * grid);
  };
  if (width) return {*width, on_grid(static_cast<double>(*width) / ratio)};
  if (height) return {on_grid(static_cast<double>(*height) * ratio), *height};
  const double across = static_cast<double>(rule.short_side) * std::max(ratio, 1.0);
  const double down = static_cast<double>(rule.short_side) / std::min(ratio, 1.0);
  const double shrink = std::min(1.0, std::sqrt(static_cast<double>(rule.most_pixels) / (across * down)));
  return {on_grid(across * shrink), on_grid(down * shrink)};
}

}  // namespace halfbyte::jobs
