#include "formats/yuv.h"

#include "core/error.h"

namespace halfbyte {
namespace {

constexpr float kLumaUnit = 219.0F / 255;
constexpr float kChromaUnit = 224.0F / 255;

/// offset + red * R + green * G + blue * B, rounded.
struct Mix {
  float offset;
  float red;
  float green;
  float blue;

  uint8_t operator()(int r, int g, int b) const {
    return static_cast<uint8_t>(offset + 0.5F + red * static_cast<float>(r) + green * static_cast<float>(g) +
                                blue * static_cast<float>(b));
  }
};

}  // namespace

Tensor to_yuv420(const Tensor& rgb, YuvMatrix matrix) {
  require(rgb.dtype() == DType::u8 && rgb.rank() == 3 && rgb.dim(2) == 3 && rgb.dim(0) % 2 == 0 &&
              rgb.dim(1) % 2 == 0 && !rgb.device().is_gpu(),
          "a frame is ", name_of(rgb.dtype()), " ", rgb.shape(), ", but must be u8 [height, width, 3] with even sides");
  const float red = matrix == YuvMatrix::bt709 ? 0.2126F : 0.299F;
  const float blue = matrix == YuvMatrix::bt709 ? 0.0722F : 0.114F;
  const float green = 1 - red - blue;
  const float u_unit = kChromaUnit / (2 * (1 - blue)) / 4;
  const float v_unit = kChromaUnit / (2 * (1 - red)) / 4;
  const Mix luma{16, kLumaUnit * red, kLumaUnit * green, kLumaUnit * blue};
  const Mix u{128, -u_unit * red, -u_unit * green, u_unit * (1 - blue)};
  const Mix v{128, v_unit * (1 - red), -v_unit * green, -v_unit * blue};

  const int64_t height = rgb.dim(0);
  const int64_t width = rgb.dim(1);
  Tensor planes = Tensor::empty({height * 3 / 2, width}, DType::u8);
  auto* y_plane = planes.data<uint8_t>();
  uint8_t* u_plane = y_plane + height * width;
  uint8_t* v_plane = u_plane + height * width / 4;
  for (int64_t line = 0; line < height; ++line) {
    const auto* pixels = rgb.row<uint8_t>(line);
    for (int64_t x = 0; x < width; ++x) *y_plane++ = luma(pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2]);
    if (line % 2 == 0) continue;
    const auto* above = rgb.row<uint8_t>(line - 1);
    for (int64_t k = 0; k < 3 * width; k += 6) {
      const auto sum = [&](int64_t at) { return above[at] + above[at + 3] + pixels[at] + pixels[at + 3]; };
      *u_plane++ = u(sum(k), sum(k + 1), sum(k + 2));
      *v_plane++ = v(sum(k), sum(k + 1), sum(k + 2));
    }
  }
  return planes;
}

}  // namespace halfbyte
