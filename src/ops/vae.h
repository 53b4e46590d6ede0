// The operations of H3's VAEs. Activations are matrices with a row for each position and a column for each channel.
#pragma once

#include "kernels/vae.h"

namespace halfbyte::ops {

/// Writes a matrix of f32, bf16 or f16 to `out`, of any of them.
void convert(Context& ctx, const Tensor& x, const Tensor& out);

/// True if these take f16: the next operation, `group_norm_silu`, `update_and_norm`, `stitch`, and exact attention
/// on heads of `kF16HeadDim` that are aligned to 16 bytes.
bool offers_f16(Context& ctx);

/// `linear` on each output's `unfold`ed row, with every operand as `Convolution` describes it. `linear` itself comes
/// here for plain rows of f16.
Tensor convolve_f16(Context& ctx, const Tensor& x, const QuantMatrix& w, const Window& window, const Epilogue& epilogue,
                    Tensor out = {});

/// The inputs of a convolution's outputs `first` to `end`, a row for each: [end - first, taps * channels].
/// x: [items * window.inputs(), channels]
Tensor unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, int64_t end);

/// silu((x - mean) / sqrt(variance + eps) * gain + bias), with the statistics of each group of channels in each run of
/// `frame_rows` rows.
Tensor group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm);

Tensor snake(Context& ctx, const Tensor& x, const Snake& snake);

/// `snake` at twice the rate, for tracks of `length` rows. The filter `up` interpolates and `down` takes every other
/// sample; both repeat a track's ends.  up, down: f32 [kResamplingTaps]
Tensor oversampled_snake(Context& ctx, const Tensor& x, int64_t length, const Snake& snake, const Tensor& up,
                         const Tensor& down);

/// stream += scales * y, in place.  stream: f32
void update_stream(Context& ctx, const Tensor& stream, const Update& update);

/// `update_stream` unless the update's y is absent; then stream / sqrt(mean(stream^2) + eps) * gain, as `dtype`.
Tensor update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                       DType dtype);

/// Frames of the picture that the tiles cover, from `first_frame` on, as f32 of `shape`: [frames, height, width,
/// channels]. Where tiles overlap, a tile fades in linearly from the one above, and that result from the one to its
/// left; both neighbours are taken as they came. The caller's starts leave no gap and end with the picture.
Tensor stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame, const Shape& shape);

struct FinishedFrames {
  Tensor pixels;
  Tensor faults;  ///< i32 [frames, height]: 1 for a line that held a value that is not finite
};

/// RGB clamped to [0, 1]: as f32, or as u8 after rounding 255 times that. The first frames fade in linearly from
/// `fading`, unless that is absent.  frames, fading: f32 [any, height, width, 3]
FinishedFrames finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                             DType dtype);

}  // namespace halfbyte::ops
