#include "ops/attention.h"
#include "ops/vae.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

Step convert(const Side& side) {
  return [x = side.put(random_normal({5, 48}, DType::f16))](Context& ctx) {
    const Tensor out = ctx.empty(x.shape(), ctx.dtype());
    ops::convert(ctx, x, out);
    return Results{out};
  };
}

Step unfold(const Side& side) {
  const Window window{{5, 3, 1, 1, 2}, {4, 3, 1, 1, 1, 1, true}, {7, 3, 1, 1, 1, 1, true}};
  return [=, x = side.activations({2 * window.inputs(), 16})](Context& ctx) {
    return Results{ops::unfold(ctx, x, window, 0, 2 * window.outputs())};
  };
}

Step group_norm(const Side& side) {
  const GroupNorm norm{side.floats({16}, 2), side.floats({16}, 3), 4, 0.01F};
  return [=, x = side.activations({666, 16}, 1, 1)](Context& ctx) {
    return Results{ops::group_norm_silu(ctx, x, 333, norm),
                   ops::group_norm_silu(ctx, x, 333, {norm.gain, norm.bias, 8, norm.eps})};
  };
}

Step snake(const Side& side) {
  const Snake snake{side.floats({16}, 1), side.floats({16}, 2)};
  const Tensor filter = side.put(Tensor::from(std::vector(kResamplingTaps, 1.0F / kResamplingTaps)));
  return [=, x = side.activations({100, 16})](Context& ctx) {
    return Results{ops::snake(ctx, x, snake), ops::oversampled_snake(ctx, x, 50, snake, filter, filter)};
  };
}

Step update_and_norm(const Side& side) {
  const Update update{side.activations({5, 2048}, 2), side.floats({2048}, 3)};
  return [=, stream = side.floats({5, 2048}, 1), gain = side.floats({2048}, 4)](Context& ctx) {
    return Results{ops::update_and_norm(ctx, stream, update, gain, 1e-5F, ctx.dtype()), stream};
  };
}

/// Two by two tiles of 4 x 4 tokens that overlap by two, in patches of 2 x 2 pixels.
Step stitch_and_finish(const Side& side) {
  const TileGrid grid{side.counting(0, 2, 2), side.counting(0, 2, 2), 4, 4, 32, 1, 2};
  return [=, tiles = side.activations({128, 12}), fading = side.floats({1, 12, 12, 3})](Context& ctx) {
    const Tensor frames = ops::stitch(ctx, tiles, grid, 0, {2, 12, 12, 3});
    const PixelScale scale{{0.5F, 0.4F, 0.6F}, {0.2F, 0.3F, 0.25F}};
    return Results{frames, ops::finish_frames(ctx, frames, fading, scale, DType::f32).pixels};
  };
}

Step convolve_f16(const Side& side) {
  const Window window{{5, 3, 1, 1, 2}, {6, 3, 1, 1, 1, 1, true}, {11, 3, 1, 1, 1, 1, true}};
  const auto halves = [&](const Shape& shape, uint64_t seed) {
    return side.put(random_normal(shape, DType::f16, seed));
  };
  return [=, x = halves({window.inputs(), 24}, 0), kernel = QuantMatrix::dense(halves({40, window.taps() * 24}, 1)),
          base = halves({window.outputs(), 40}, 2), layer = QuantMatrix::dense(halves({272, 24}, 3)),
          bias = side.floats({272}, 4)](Context& ctx) {
    return Results{ops::convolve_f16(ctx, x, kernel, window, {.residual = {base}}),
                   ops::convolve_f16(ctx, x, layer, {}, {.bias = bias, .swiglu = true})};
  };
}

Step attend_f16(const Side& side) {
  const auto heads = [&](uint64_t seed) { return side.put(random_normal({600, 2L * kF16HeadDim}, DType::f16, seed)); };
  return [q = heads(0), k = heads(1), v = heads(2),
          transform = random_transform(600, kF16HeadDim, kF16HeadDim / 2, true, side.ctx.device())](Context& ctx) {
    return Results{ops::attention(ctx, {ctx.upload(q), ctx.upload(k), v, kF16HeadDim},
                                  {.transform = transform, .sequence_rows = 300})};
  };
}

}  // namespace

void add_vae_trials(Plan& plan) {
  const double bound = plan.bound(2e-6, 0x1p-8);
  plan.add({"vae convert", 0, convert});
  plan.add({"vae unfold", 0, unfold});
  plan.add({"vae group norm", plan.bound(3e-5, 0x1p-8), group_norm});
  plan.add({"vae snake", bound, snake});
  plan.add({"vae update and norm", bound, update_and_norm});
  plan.add({"vae stitch and finish", 2e-6, stitch_and_finish});
  if (!ops::offers_f16(plan.ctx)) return;
  plan.add({"vae convolution in f16", 0x1p-11, convolve_f16});
  plan.add({"vae attention in f16", 0x1p-10, attend_f16});
}

}  // namespace halfbyte::selftest
