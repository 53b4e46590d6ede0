#include "models/qwen_vl/pictures.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/scalar.h"
#include "nn/rope.h"

namespace halfbyte::models::qwen_vl {
namespace {

constexpr float kRopeBase = 10000;
/// Pillow's fixed point, which decides how ties round.
constexpr int kWeightBits = 22;

double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/// Resizes the middle axis of u8 [outer, length, inner].
Tensor resize_axis(const Tensor& source, int64_t length) {
  const int64_t inner = source.dim(2);
  Tensor target = Tensor::empty({source.dim(0), length, inner}, DType::u8);
  const double step = static_cast<double>(source.dim(1)) / static_cast<double>(length);
  const double reach = std::max(step, 1.0);
  for (int64_t place = 0; place < length; ++place) {
    const double centre = (static_cast<double>(place) + 0.5) * step;
    const int64_t first = std::max<int64_t>(0, std::llround(centre - 2 * reach));
    const int64_t end = std::min<int64_t>(source.dim(1), std::llround(centre + 2 * reach));
    std::vector<double> weights;
    for (int64_t tap = first; tap < end; ++tap)
      weights.push_back(cubic((static_cast<double>(tap) + 0.5 - centre) / reach));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    std::vector<int64_t> fixed;
    fixed.reserve(weights.size());
    for (const double weight : weights) fixed.push_back(std::llround(std::ldexp(weight / total, kWeightBits)));
    for (int64_t outer = 0; outer < source.dim(0); ++outer) {
      const auto* from = source.row<uint8_t>(outer);
      auto* to = target.row<uint8_t>(outer) + place * inner;
      for (int64_t i = 0; i < inner; ++i) {
        int64_t sum = int64_t{1} << (kWeightBits - 1);
        for (int64_t tap = first; tap < end; ++tap) sum += fixed[tap - first] * from[tap * inner + i];
        to[i] = static_cast<uint8_t>(std::clamp<int64_t>(sum >> kWeightBits, 0, 255));
      }
    }
  }
  return target;
}

/// A patch's place along one side of the picture.
struct Place {
  int64_t index;
  int64_t count;
};

void copy_pixels(const VisionConfig& config, const std::vector<Tensor>& frames, Place row, Place col, float* target) {
  const int64_t side = config.patch;
  for (int64_t plane = 0; plane < 3 * config.patch_frames; ++plane) {
    const int64_t colour = plane / config.patch_frames;
    const Tensor& picture = frames[plane % config.patch_frames];
    const float mean = config.pixel_mean.at(colour), deviation = config.pixel_std.at(colour);
    for (int64_t y = 0; y < side; ++y) {
      const uint8_t* line = picture.row<uint8_t>(row.index * side + y) + 3 * col.index * side + colour;
      for (int64_t x = 0; x < side; ++x)
        *target++ = (static_cast<float>(line[3 * x]) / config.full_scale - mean) / deviation;
    }
  }
}

void interpolate_position(const Tensor& learned, int64_t side, Place row, Place col, float* target) {
  const auto on_grid = [&](Place place) {
    return static_cast<double>(place.index * (side - 1)) / static_cast<double>(std::max<int64_t>(place.count - 1, 1));
  };
  const double y = on_grid(row);
  const double x = on_grid(col);
  const int64_t width = learned.cols();
  std::fill_n(target, width, 0.0F);
  for (auto j = static_cast<int64_t>(y); j < std::min(side, static_cast<int64_t>(y) + 2); ++j) {
    for (auto i = static_cast<int64_t>(x); i < std::min(side, static_cast<int64_t>(x) + 2); ++i) {
      const auto share =
          static_cast<float>((1 - std::abs(y - static_cast<double>(j))) * (1 - std::abs(x - static_cast<double>(i))));
      const auto* corner = learned.row<float>(j * side + i);
      for (int64_t k = 0; k < width; ++k) target[k] += share * corner[k];
    }
  }
}

void write_rotation(int64_t pairs_per_axis, Place row, Place col, float amplitude, float* target) {
  const std::vector<float> frequencies = nn::rope_frequencies(kRopeBase, 2 * pairs_per_axis);
  for (const int64_t position : {row.index, col.index}) {
    for (const float frequency : frequencies) {
      *target++ = amplitude * std::cos(static_cast<float>(position) * frequency);
      *target++ = amplitude * std::sin(static_cast<float>(position) * frequency);
    }
  }
}

Grid nearest_grid(const VisionConfig& config, const Shape& size, double least_pixels, double most_pixels) {
  const auto side = static_cast<double>(config.token_side());
  const auto height = static_cast<double>(size[0]);
  const auto width = static_cast<double>(size[1]);
  double rows = std::nearbyint(height / side);
  double cols = std::nearbyint(width / side);
  if (const double pixels = rows * cols * side * side; pixels > most_pixels) {
    const double shrink = std::sqrt(height * width / most_pixels);
    rows = std::max(1.0, std::floor(height / shrink / side));
    cols = std::max(1.0, std::floor(width / shrink / side));
  } else if (pixels < least_pixels) {
    const double growth = std::sqrt(least_pixels / (height * width));
    rows = std::ceil(height * growth / side);
    cols = std::ceil(width * growth / side);
  }
  return {static_cast<int64_t>(rows), static_cast<int64_t>(cols)};
}

Tensor frame_of(const Tensor& frames, int64_t index) {
  return frames.slice_rows(index, index + 1).reshape({frames.dim(1), frames.dim(2), 3});
}

}  // namespace

Grid grid_of(const VisionConfig& config, const Tensor& picture) {
  if (picture.rank() == 4) {
    const int64_t side = config.token_side();
    require(picture.dtype() == DType::u8 && picture.rows() == config.patch_frames && picture.size() > 0 &&
                picture.dim(1) % side == 0 && picture.dim(2) % side == 0 && picture.dim(3) == 3,
            "a piece of a clip is ", name_of(picture.dtype()), " ", picture.shape(), ", which is not on the grid");
    return {picture.dim(1) / side, picture.dim(2) / side};
  }
  require(picture.dtype() == DType::u8 && picture.rank() == 3 && picture.dim(2) == 3 && picture.size() > 0,
          "a picture is ", name_of(picture.dtype()), " ", picture.shape(), ", but must be u8 [height, width, 3]");
  return nearest_grid(config, picture.shape(), static_cast<double>(config.least_pixels),
                      static_cast<double>(config.most_pixels));
}

std::vector<Tensor> cut_clip(const VisionConfig& config, const Tensor& frames) {
  const int64_t count = round_up(frames.rows(), config.patch_frames);
  const auto for_a_frame = [&](int64_t pixels) { return static_cast<double>(pixels) / static_cast<double>(count); };
  const Grid grid = nearest_grid(config, {frames.dim(1), frames.dim(2)}, for_a_frame(config.least_clip_pixels),
                                 for_a_frame(config.most_clip_pixels));
  const int64_t height = grid.rows * config.token_side(), width = grid.cols * config.token_side();
  std::vector<Tensor> pieces;
  for (int64_t index = 0; index < count; ++index) {
    if (index % config.patch_frames == 0)
      pieces.push_back(Tensor::empty({config.patch_frames, height, width, 3}, DType::u8));
    copy(resize(frame_of(frames, std::min(index, frames.rows() - 1)), height, width),
         frame_of(pieces.back(), index % config.patch_frames));
  }
  return pieces;
}

Tensor resize(const Tensor& picture, int64_t height, int64_t width) {
  if (picture.dim(0) == height && picture.dim(1) == width) return picture;
  const Tensor narrowed = resize_axis(picture, width);
  return resize_axis(narrowed.reshape({1, picture.dim(0), 3 * width}), height).reshape({height, width, 3});
}

Patches cut_patches(const VisionConfig& config, const Tensor& picture, const Tensor& learned_positions, float amplitude,
                    ThreadPool& threads) {
  const Grid grid = grid_of(config, picture);
  std::vector<Tensor> sized;
  if (picture.rank() == 3)
    sized.assign(config.patch_frames,
                 resize(picture, grid.rows * config.token_side(), grid.cols * config.token_side()));
  while (std::ssize(sized) < config.patch_frames) sized.push_back(frame_of(picture, std::ssize(sized)));
  const int64_t merge = config.merge;
  const int64_t count = grid.tokens() * merge * merge;
  Patches patches{Tensor::empty({count, 3 * config.patch_frames * config.patch * config.patch}, DType::f32),
                  Tensor::empty({count, config.width}, DType::f32),
                  Tensor::empty({count, config.head_dim() / 2, 2}, DType::f32)};
  threads.run(count, [&](int64_t patch, int /*worker*/) {
    const int64_t token = patch / (merge * merge);
    const Place row{token / grid.cols * merge + patch / merge % merge, grid.rows * merge};
    const Place col{token % grid.cols * merge + patch % merge, grid.cols * merge};
    copy_pixels(config, sized, row, col, patches.pixels.row<float>(patch));
    interpolate_position(learned_positions, config.position_side, row, col, patches.positions.row<float>(patch));
    write_rotation(config.head_dim() / 4, row, col, amplitude, patches.rotation.row<float>(patch));
  });
  return patches;
}

}  // namespace halfbyte::models::qwen_vl
