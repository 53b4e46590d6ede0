#include "jobs/h3/video/preview.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "core/scalar.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kPaletteLatents = 28;  // along a side: two tiles of the released VAE
constexpr int64_t kMostFrames = 12;
constexpr int64_t kFramesAcross = 4;

uint8_t to_level(double value) { return static_cast<uint8_t>(std::clamp(std::round(value), 0.0, 255.0)); }

/// The mean of one colour over each latent's pixels.
std::vector<double> mean_levels(const Tensor& picture, int64_t colour, int64_t side) {
  const int64_t width = picture.dim(2);
  std::vector<double> means(picture.dim(1) * width / (side * side));
  for (int64_t pixel = 0; pixel < picture.size() / 3; ++pixel) {
    means[pixel / width / side * (width / side) + pixel % width / side] +=
        picture.data<uint8_t>()[3 * pixel + colour] / static_cast<double>(side * side);
  }
  return means;
}

}  // namespace

Tensor palette_picture(int64_t pixels_per_latent) {
  const int64_t side = kPaletteLatents * pixels_per_latent;
  const Tensor picture = Tensor::empty({1, side, side, 3}, DType::u8);
  const Random random(0);
  for (int64_t index = 0; index < picture.size(); ++index) {
    double level = 128;
    // Detail within a latent is weaker than the patches around it, as in a photograph.
    for (int64_t cell = std::max<int64_t>(pixels_per_latent / 4, 1); cell <= 4 * pixels_per_latent; cell *= 2) {
      const int64_t place = (cell * side + index / 3 / side / cell) * side + index / 3 % side / cell;
      level += 40 * static_cast<double>(cell) / static_cast<double>(pixels_per_latent + cell) * std::sqrt(12.0) *
               (random.uniform(3 * place + index % 3) - 0.5);
    }
    picture.data<uint8_t>()[index] = to_level(level);
  }
  return picture;
}

// By coordinate descent, which a few dozen weights need no more than.
Tensor fit_palette(const Tensor& picture, const Tensor& latents) {
  constexpr int kSweeps = 300;
  constexpr double kRidge = 1e-3;
  const int64_t channels = latents.dim(1), count = latents.size() / channels;
  const Tensor inputs =
      join_rows({latents.reshape({channels, count}), Tensor::from(std::vector<float>(count, 1), {1, count})});
  const Tensor palette = Tensor::zeros({3, channels + 1}, DType::f32);
  for (int64_t colour = 0; colour < 3; ++colour) {
    std::vector<double> rest = mean_levels(picture, colour, picture.dim(2) / latents.dim(4));
    for (int64_t turn = 0; turn < kSweeps * inputs.rows(); ++turn) {
      const int64_t channel = channels - turn % inputs.rows();
      const auto* input = inputs.row<float>(channel);
      float& weight = palette.row<float>(colour)[channel];
      const double ridge = channel == channels ? 0 : kRidge * static_cast<double>(count);
      const double change = (std::inner_product(rest.begin(), rest.end(), input, 0.0) - ridge * weight) /
                            (std::inner_product(input, input + count, input, 0.0) + ridge);
      weight += static_cast<float>(change);
      for (int64_t i = 0; i < count; ++i) rest[i] -= change * input[i];
    }
  }
  return palette;
}

Tensor contact_sheet(const Estimate& estimate, const Tensor& palette) {
  constexpr int64_t kPatch = h3::kPatch;
  const h3::LatentSize& size = estimate.size;
  const int64_t shown = std::min(size.frames, kMostFrames), across = std::min(shown, kFramesAcross);
  const int64_t channels = palette.cols() - 1;
  const Tensor sheet = Tensor::zeros({ceil_div(shown, across) * size.height, across * size.width, 3}, DType::u8);
  for (int64_t line = 0; line < shown * size.height; ++line) {
    const int64_t place = line / size.height, y = line % size.height;
    const int64_t frame = place * (size.frames - 1) / std::max<int64_t>(shown - 1, 1);
    auto* target = sheet.row<uint8_t>(place / across * size.height + y) + place % across * size.width * 3;
    for (int64_t x = 0; x < size.width; ++x) {
      const int64_t row = (frame * size.height + y) / kPatch * (size.width / kPatch) + x / kPatch;
      const float* latent = estimate.rows.video.row<float>(row) + y % kPatch * kPatch + x % kPatch;
      for (int64_t colour = 0; colour < 3; ++colour) {
        const auto* weights = palette.row<float>(colour);
        float level = weights[channels];
        for (int64_t channel = 0; channel < channels; ++channel)
          level += weights[channel] * latent[channel * kPatch * kPatch];
        *target++ = to_level(level);
      }
    }
  }
  return sheet;
}

}  // namespace halfbyte::jobs
