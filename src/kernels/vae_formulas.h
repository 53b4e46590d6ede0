// The VAEs' operations that compute each element alone, written once for the CPU and the GPU. Each is a function of
// a row and a column, below its `rows` and `cols`.
#pragma once

#include "kernels/recipes.h"
#include "kernels/vae.h"

namespace halfbyte::kernels::vae {

/// A matrix that is read as f32, bf16 or f16, and written as those or as u8.
struct Elements {
  void* data;
  int64_t stride;
  DType dtype;

  Elements(const Tensor& tensor) : data(tensor.data()), stride(tensor.row_stride()), dtype(tensor.dtype()) {}

  HB_HD float load(int64_t row, int64_t col) const {
    if (dtype == DType::f32) return static_cast<const float*>(data)[row * stride + col];
    const uint16_t bits = static_cast<const uint16_t*>(data)[row * stride + col];
    return dtype == DType::bf16 ? decode_bf16(bits) : decode_f16(bits);
  }
  HB_HD void store(int64_t row, int64_t col, float value) const {
    if (dtype == DType::f32) {
      static_cast<float*>(data)[row * stride + col] = value;
    } else if (dtype != DType::u8) {
      static_cast<uint16_t*>(data)[row * stride + col] = dtype == DType::bf16 ? encode_bf16(value) : encode_f16(value);
    } else {
      static_cast<uint8_t*>(data)[row * stride + col] = static_cast<uint8_t>(rintf(255 * value));
    }
  }
};

HB_HD int clamp_index(int index, int size) { return index < 0 ? 0 : index < size ? index : size - 1; }

/// Step `index` of a cross-fade that is `extent` long.
HB_HD float fade(float from, float to, int index, int extent) {
  const float share = static_cast<float>(index) / static_cast<float>(extent);
  return from * (1 - share) + to * share;
}

struct Convert {
  int64_t rows, cols;
  Elements x, out;

  Convert(const Tensor& x, const Tensor& out) : rows(x.rows()), cols(x.cols()), x(x), out(out) {}
  HB_HD void operator()(int64_t row, int col) const { out.store(row, col, x.load(row, col)); }
};

/// Which row of the input each tap of each output reads.
struct Taps {
  Window window;
  int frames, height, width;  ///< of the output

  explicit Taps(const Window& window)
      : window(window), frames(window.time.outputs()), height(window.y.outputs()), width(window.x.outputs()) {}

  /// Negative for a zero.
  HB_HD static int position(const WindowAxis& axis, int output, int tap) {
    const int index = output * axis.stride + tap * axis.dilation - axis.before;
    if (index >= 0 && index < axis.size) return index;
    return !axis.reflects ? -1 : index < 0 ? -index : 2 * (axis.size - 1) - index;
  }

  /// Negative for a row of zeros.
  HB_HD int64_t source(int output, int tap) const {
    const int line = output / width, frame = line / height, tap_line = tap / window.x.taps;
    const int t = position(window.time, frame % frames, tap_line / window.y.taps);
    const int y = position(window.y, line % height, tap_line % window.y.taps);
    const int x = position(window.x, output % width, tap % window.x.taps);
    if (t < 0 || y < 0 || x < 0) return -1;
    return ((int64_t{frame / frames} * window.time.size + t) * window.y.size + y) * window.x.size + x;
  }
};

struct NormalizeGroups {
  int64_t rows, cols;
  Elements x, out;
  const float *gain, *bias;
  const float* statistics;  ///< [frames, groups] of (mean, inverse deviation)
  int frame_rows, groups, group_cols;

  NormalizeGroups(const Tensor& x, int64_t frame_rows, const GroupNorm& norm, const Tensor& statistics,
                  const Tensor& out)
      : rows(x.rows()),
        cols(x.cols()),
        x(x),
        out(out),
        gain(norm.gain.data<float>()),
        bias(norm.bias.data<float>()),
        statistics(statistics.data<float>()),
        frame_rows(static_cast<int>(frame_rows)),
        groups(static_cast<int>(norm.groups)),
        group_cols(static_cast<int>(cols / norm.groups)) {}

  HB_HD const float* statistics_of(int64_t row, int col) const {
    return statistics + 2 * (static_cast<int>(row) / frame_rows * groups + col / group_cols);
  }
  HB_HD float activate(float value, const float* own, int col) const {
    return silu((value - own[0]) * own[1] * gain[col] + bias[col]);
  }
  HB_HD void operator()(int64_t row, int col) const {
    out.store(row, col, activate(x.load(row, col), statistics_of(row, col), col));
  }
};

/// A filter centred between two samples of the doubled rate reaches this far back, at that rate.
constexpr int kFilterReach = kResamplingTaps / 2 - 1;

struct ApplySnake {
  int64_t rows, cols;
  Elements x, out;
  const float *frequencies, *amplitudes, *filter;
  int length;

  ApplySnake(const Tensor& x, const Snake& snake, const Tensor& filter, int64_t length, const Tensor& out)
      : rows(out.rows()),
        cols(out.cols()),
        x(x),
        out(out),
        frequencies(snake.frequencies.data<float>()),
        amplitudes(snake.amplitudes.data<float>()),
        filter(filter.data<float>()),
        length(static_cast<int>(length)) {}

  HB_HD float doubled(int row, int col) const {
    const int first = row / (2 * length) * length, reached = row - 2 * first + kFilterReach;
    float sum = 0;
    for (int i = 0; i < kResamplingTaps / 2; ++i)
      sum += filter[2 * i + reached % 2] * x.load(first + clamp_index(reached / 2 - i, length), col);
    return 2 * sum;
  }

  HB_HD void operator()(int64_t row, int col) const {
    const float value = filter != nullptr ? doubled(static_cast<int>(row), col) : x.load(row, col);
    const float wave = sinf(value * frequencies[col]);
    out.store(row, col, value + amplitudes[col] * (wave * wave));
  }
};

struct HalveRate {
  int64_t rows, cols;
  Elements x, out;
  const float* filter;
  int length;  ///< of the result

  HalveRate(const Tensor& x, const Tensor& filter, int64_t length, const Tensor& out)
      : rows(out.rows()),
        cols(out.cols()),
        x(x),
        out(out),
        filter(filter.data<float>()),
        length(static_cast<int>(length)) {}

  HB_HD void operator()(int64_t row, int col) const {
    const int sample = static_cast<int>(row) % length;
    float sum = 0;
    for (int tap = 0; tap < kResamplingTaps; ++tap)
      sum += filter[tap] * x.load(2 * (row - sample) + clamp_index(2 * sample + tap - kFilterReach, 2 * length), col);
    out.store(row, col, sum);
  }
};

/// A row is a line of a frame.
struct Stitch {
  /// Along one axis, in pixels.
  struct Axis {
    const int32_t* starts;
    int tiles, side, tokens;

    HB_HD int start(int tile) const { return starts[tile] * side; }
    HB_HD int overlap(int tile) const { return tile == 0 ? 0 : start(tile - 1) + tokens * side - start(tile); }
    HB_HD int tile_of(int pixel) const {
      int tile = 0;
      while (tile + 1 < tiles && start(tile + 1) <= pixel) ++tile;
      return tile;
    }
  };

  int64_t rows, cols;
  Elements tiles, out;
  Axis down, across;
  int64_t rows_per_tile;
  int patch_frames, first_frame, height, channels;

  Stitch(const Tensor& tiles, const TileGrid& grid, int64_t first_frame, const Tensor& frames)
      : rows(frames.dim(0) * frames.dim(1)),
        cols(frames.dim(2) * frames.dim(3)),
        tiles(tiles),
        out(frames.reshape({rows, cols})),
        down(axis(grid.tops, grid.patch_side, grid.tile_height)),
        across(axis(grid.lefts, grid.patch_side, grid.tile_width)),
        rows_per_tile(grid.rows_per_tile),
        patch_frames(static_cast<int>(grid.patch_frames)),
        first_frame(static_cast<int>(first_frame)),
        height(static_cast<int>(frames.dim(1))),
        channels(static_cast<int>(frames.dim(3))) {}

  static Axis axis(const Tensor& starts, int64_t side, int64_t tokens) {
    return {starts.data<int32_t>(), static_cast<int>(starts.size()), static_cast<int>(side), static_cast<int>(tokens)};
  }

  /// What tile (i, j) gives for the picture's pixel (y, x).
  HB_HD float raw(int i, int j, int frame, int y, int x, int channel) const {
    const int side = down.side;
    y -= down.start(i);
    x -= across.start(j);
    const int token = (frame / patch_frames * down.tokens + y / side) * across.tokens + x / side;
    return tiles.load((i * across.tiles + j) * rows_per_tile + token,
                      ((channel * patch_frames + frame % patch_frames) * side + y % side) * side + x % side);
  }

  HB_HD void operator()(int64_t row, int col) const {
    const int frame = first_frame + static_cast<int>(row) / height, y = static_cast<int>(row) % height;
    const int x = col / channels, channel = col % channels;
    const int i = down.tile_of(y), j = across.tile_of(x);
    float value = raw(i, j, frame, y, x, channel);
    if (y - down.start(i) < down.overlap(i))
      value = fade(raw(i - 1, j, frame, y, x, channel), value, y - down.start(i), down.overlap(i));
    if (x - across.start(j) < across.overlap(j))
      value = fade(raw(i, j - 1, frame, y, x, channel), value, x - across.start(j), across.overlap(j));
    out.store(row, col, value);
  }
};

/// A row is a line of a frame.
struct FinishFrames {
  int64_t rows, cols;
  Elements x, out;
  const float* fading;
  int32_t* faults;
  PixelScale scale;
  int height, fading_frames;

  FinishFrames(const Tensor& frames, const Tensor& fading, const PixelScale& scale, const Tensor& out,
               const Tensor& faults)
      : rows(frames.dim(0) * frames.dim(1)),
        cols(frames.dim(2) * frames.dim(3)),
        x(frames.reshape({rows, cols})),
        out(out.reshape({rows, cols})),
        fading(fading.data<float>()),
        faults(faults.data<int32_t>()),
        scale(scale),
        height(static_cast<int>(frames.dim(1))),
        fading_frames(fading ? static_cast<int>(fading.rows()) : 0) {}

  HB_HD static float of_channel(const float (&values)[3], int channel) {
    return channel == 0 ? values[0] : channel == 1 ? values[1] : values[2];
  }

  HB_HD void operator()(int64_t row, int col) const {
    const int frame = static_cast<int>(row) / height;
    float value = x.load(row, col);
    if (frame < fading_frames) value = fade(fading[row * cols + col], value, frame, fading_frames);
    if (!(fabsf(value) < INFINITY)) faults[row] = 1;
    value = value * of_channel(scale.deviations, col % 3) + of_channel(scale.means, col % 3);
    out.store(row, col, value > 1 ? 1 : value > 0 ? value : 0);
  }
};

}  // namespace halfbyte::kernels::vae
