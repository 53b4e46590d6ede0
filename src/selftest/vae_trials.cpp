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
  const GroupNorm norm{side.floats({12}, 2), side.floats({12}, 3), 4, 0.01F};
  return [=, x = side.activations({666, 12}, 1, 1)](Context& ctx) {
    return Results{ops::group_norm_silu(ctx, x, 333, norm)};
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

}  // namespace

void add_vae_trials(Plan& plan) {
  const double bound = plan.bound(2e-6, 0x1p-8);
  plan.add({"vae convert", 0, convert});
  plan.add({"vae unfold", 0, unfold});
  plan.add({"vae group norm", plan.bound(3e-5, 0x1p-8), group_norm});
  plan.add({"vae snake", bound, snake});
  plan.add({"vae update and norm", bound, update_and_norm});
  plan.add({"vae stitch and finish", 2e-6, stitch_and_finish});
}

}  // namespace halfbyte::selftest
