#include "ops/vae.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {
namespace {

// The kernels count rows in 32 bits, and some results have twice x's.
void check_rows(const Checks& check, const Tensor& x, int64_t item_rows) {
  check.activations_or_f16("x", x);
  HB_ASSERT(item_rows > 0 && x.rows() > 0 && x.rows() % item_rows == 0);
  require(x.rows() <= INT32_MAX / 2, "a VAE cannot take ", x.rows(), " positions at once");
}

void check_window(const Checks& check, const Tensor& x, const Window& window) {
  check_rows(check, x, window.inputs());
  for (const WindowAxis& axis : {window.time, window.y, window.x}) {
    HB_ASSERT(axis.before + axis.size + axis.after > (axis.taps - 1) * axis.dilation);
    require(!axis.reflects || (axis.before < axis.size && axis.after < axis.size), "unfold: an axis of ", axis.size,
            " is too short to be reflected");
  }
}

void check_snake(const Checks& check, const Tensor& x, const Snake& snake) {
  check.vector("frequencies", snake.frequencies, DType::f32, x.cols());
  check.vector("amplitudes", snake.amplitudes, DType::f32, x.cols());
}

void check_update(const Checks& check, const Tensor& stream, const Update& update) {
  check.matrix("the stream", stream, DType::f32, Checks::kAny, stream.cols());
  if (!update.y) return;
  check.activations_or_f16("y", update.y);
  check.matrix("y", update.y, update.y.dtype(), stream.rows(), stream.cols());
  check.vector("scales", update.scales, DType::f32, stream.cols());
}

}  // namespace

void convert(Context& ctx, const Tensor& x, const Tensor& out) {
  const Checks check(ctx, "convert");
  const auto float_type = [](const Tensor& matrix) {
    return matrix.dtype() == DType::f16 || matrix.dtype() == DType::bf16 ? matrix.dtype() : DType::f32;
  };
  check.matrix("out", out, float_type(out), x.rows(), x.cols());
  check.matrix("x", x, float_type(x), out.rows(), out.cols());
  if (out.size() > 0) kernels::backend(ctx).convert(ctx, x, out);
}

bool offers_f16(Context& ctx) { return kernels::backend(ctx).offers_f16(ctx); }

Tensor convolve_f16(Context& ctx, const Tensor& x, const QuantMatrix& w, const Window& window, const Epilogue& epilogue,
                    Tensor out) {
  const Checks check(ctx, "convolve_f16");
  check_window(check, x, window);
  const int64_t rows = x.rows() / window.inputs() * window.outputs(), cols = epilogue.swiglu ? w.rows / 2 : w.rows;
  require(x.cols() % kF16Channels == 0 && cols % kF16Channels == 0, "convolve_f16: ", x.cols(), " inputs and ", cols,
          " outputs are not multiples of ", kF16Channels);
  HB_ASSERT(!epilogue.lora_input && !epilogue.residual.gate && !(epilogue.swiglu && epilogue.residual.base));
  if (!out) out = ctx.empty({rows, cols}, DType::f16);
  check.matrix("x", x, DType::f16, x.rows(), x.cols());
  check.matrix("the weight", w.codes, DType::f16, w.rows, window.taps() * x.cols());
  check.matrix("out", out, DType::f16, rows, cols);
  if (epilogue.bias) check.vector("bias", epilogue.bias, DType::f32, w.rows);
  if (epilogue.residual.base) check.matrix("the residual", epilogue.residual.base, DType::f16, rows, cols);
  kernels::backend(ctx).convolve_f16(ctx, {x, w, window, epilogue, out});
  return out;
}

Tensor unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, int64_t end) {
  check_window(Checks(ctx, "unfold"), x, window);
  HB_ASSERT(0 <= first && first < end && end <= x.rows() / window.inputs() * window.outputs());
  Tensor out = ctx.empty({end - first, window.taps() * x.cols()}, x.dtype());
  kernels::backend(ctx).unfold(ctx, x, window, first, out);
  return out;
}

Tensor group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm) {
  const Checks check(ctx, "group_norm");
  check_rows(check, x, frame_rows);
  check.vector("gain", norm.gain, DType::f32, x.cols());
  check.vector("bias", norm.bias, DType::f32, x.cols());
  require(norm.groups > 0 && x.cols() % norm.groups == 0, "group_norm: ", x.cols(), " channels do not form ",
          norm.groups, " groups");
  Tensor out = ctx.empty(x.shape(), x.dtype());
  kernels::backend(ctx).group_norm_silu(ctx, x, frame_rows, norm, out);
  return out;
}

Tensor snake(Context& ctx, const Tensor& x, const Snake& snake) {
  const Checks check(ctx, "snake");
  check_rows(check, x, 1);
  check_snake(check, x, snake);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  kernels::backend(ctx).snake(ctx, x, snake, {}, x.rows(), out);
  return out;
}

Tensor oversampled_snake(Context& ctx, const Tensor& x, int64_t length, const Snake& snake, const Tensor& up,
                         const Tensor& down) {
  const Checks check(ctx, "oversampled_snake");
  check_rows(check, x, length);
  check_snake(check, x, snake);
  check.vector("up", up, DType::f32, kResamplingTaps);
  check.vector("down", down, DType::f32, kResamplingTaps);
  const Tensor doubled = ctx.empty({2 * x.rows(), x.cols()}, DType::f32);
  kernels::backend(ctx).snake(ctx, x, snake, up, length, doubled);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  kernels::backend(ctx).halve_rate(ctx, doubled, down, length, out);
  return out;
}

void update_stream(Context& ctx, const Tensor& stream, const Update& update) {
  check_update(Checks(ctx, "update_stream"), stream, update);
  if (update.y && stream.size() > 0) kernels::backend(ctx).update_and_norm(ctx, stream, update, {}, 0, {});
}

Tensor update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                       DType dtype) {
  const Checks check(ctx, "update_and_norm");
  check_update(check, stream, update);
  check.vector("gain", gain, DType::f32, stream.cols());
  Tensor out = ctx.empty(stream.shape(), dtype);
  check.activations_or_f16("the result", out);
  if (out.size() > 0) kernels::backend(ctx).update_and_norm(ctx, stream, update, gain, eps, out);
  return out;
}

Tensor stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame, const Shape& shape) {
  const Checks check(ctx, "stitch");
  HB_ASSERT(shape.size() == 4 && element_count(shape) > 0 && first_frame >= 0);
  HB_ASSERT(((first_frame + shape[0] - 1) / grid.patch_frames + 1) * grid.tile_height * grid.tile_width <=
            grid.rows_per_tile);
  check.vector("tops", grid.tops, DType::i32, grid.tops.size());
  check.vector("lefts", grid.lefts, DType::i32, grid.lefts.size());
  check.activations_or_f16("tiles", tiles);
  check.matrix("tiles", tiles, tiles.dtype(), grid.tops.size() * grid.lefts.size() * grid.rows_per_tile,
               shape[3] * grid.patch_frames * grid.patch_side * grid.patch_side);
  Tensor out = ctx.empty(shape, DType::f32);
  kernels::backend(ctx).stitch(ctx, tiles, grid, first_frame, out);
  return out;
}

FinishedFrames finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                             DType dtype) {
  const Checks check(ctx, "finish_frames");
  HB_ASSERT(frames.rank() == 4 && frames.dim(3) == 3 && frames.size() > 0);
  require(dtype == DType::u8 || dtype == DType::f32, "pixels can be u8 or f32, not ", name_of(dtype));
  check.vector("frames", frames, DType::f32, frames.size());
  if (fading) check.vector("fading", fading, DType::f32, fading.rows() * frames.cols());
  FinishedFrames out{ctx.empty(frames.shape(), dtype), ctx.empty({frames.dim(0), frames.dim(1)}, DType::i32)};
  ctx.fill_zero(out.faults);
  kernels::backend(ctx).finish_frames(ctx, frames, fading, scale, out.pixels, out.faults);
  return out;
}

}  // namespace halfbyte::ops
