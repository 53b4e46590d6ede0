// The size of a clip whose sides are left open.
#pragma once

#include <cstdint>
#include <optional>

namespace halfbyte::jobs {

struct Canvas {
  int64_t width = 0;
  int64_t height = 0;
};

/// The defaults are the released model's.
struct CanvasRule {
  int64_t grid = 32;  ///< pixels to a token
  int64_t short_side = 768;
  int64_t most_pixels = int64_t{1344} * 768;
};

/// The sides that are given, with the others in the proportions of `like` and on the grid. With neither, the rule's
/// short side, shrunk if need be to its most pixels.
Canvas choose_canvas(std::optional<int64_t> width, std::optional<int64_t> height, Canvas like = {16, 9},
                     const CanvasRule& rule = {});

}  // namespace halfbyte::jobs
