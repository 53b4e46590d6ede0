// The operations of H3's VAEs. Activations are matrices with a row for each position and a column for each channel.
#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte {

/// How a convolution moves along one axis: tap j of output i reads position i * stride + j * dilation - before.
struct WindowAxis {
  int size = 1;  ///< of the input
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int before = 0;  ///< padding
  int after = 0;
  bool reflects = false;  ///< the padding mirrors the input about its edge, and is otherwise zero

  int outputs() const { return (before + size + after - (taps - 1) * dilation - 1) / stride + 1; }
};

/// Rows are ordered by item of the batch, then time, y and x; taps by time, y and x.
struct Window {
  WindowAxis time{};
  WindowAxis y{};
  WindowAxis x{};

  int64_t inputs() const { return int64_t{time.size} * y.size * x.size; }
  int64_t outputs() const { return int64_t{time.outputs()} * y.outputs() * x.outputs(); }
  int64_t taps() const { return int64_t{time.taps} * y.taps * x.taps; }
  bool is_pointwise() const { return taps() == 1 && outputs() == inputs(); }
};

/// Attention in f16 takes heads of this size, and a convolution multiples of this many channels.
constexpr int kF16HeadDim = 64;
constexpr int kF16Channels = 8;

/// A layer on the window of each output, all in f16 and with rows that are aligned to 16 bytes.
struct Convolution {
  const Tensor& x;       ///< [items * window.inputs(), inputs]
  const QuantMatrix& w;  ///< dense [outputs, taps * inputs]
  const Window& window;
  const Epilogue& epilogue;  ///< with no LoRA and no gate
  const Tensor& out;
};

struct GroupNorm {
  Tensor gain;  ///< f32 [channels]
  Tensor bias;
  int64_t groups;
  float eps;
};

/// x + sin(x * frequency)^2 * amplitude, for each channel.
struct Snake {
  Tensor frequencies;  ///< f32 [channels]
  Tensor amplitudes;
};

constexpr int kResamplingTaps = 12;

/// A branch's result on its way into a residual stream: stream += scales * y.
struct Update {
  Tensor y;
  Tensor scales;  ///< f32 [cols]
};

/// Equal tiles that cover a picture, row by row. A tile is `rows_per_tile` rows, of which the first are its tokens in
/// the order (t, y, x), and a token is a patch [channel][frame][y][x].
struct TileGrid {
  Tensor tops;          ///< i32 [tiles down], in tokens, ascending from 0
  Tensor lefts;         ///< i32 [tiles across]
  int64_t tile_height;  ///< in tokens
  int64_t tile_width;
  int64_t rows_per_tile;
  int64_t patch_frames = 1;
  int64_t patch_side = 1;
};

/// RGB = value * deviation + mean.
struct PixelScale {
  float means[3];
  float deviations[3];
};

}  // namespace halfbyte
