#include "ops/delta_net.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::ops {
namespace {

void check_weights(const Checks& check, const DeltaNetWeights& weights) {
  const DeltaNetSizes& sizes = weights.sizes;
  require(std::min({sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim, sizes.taps}) > 0 &&
              sizes.value_heads % sizes.key_heads == 0 && std::max(sizes.key_dim, sizes.value_dim) <= kMaxDeltaHeadDim,
          "delta_net: cannot run ", sizes.key_heads, " key heads of ", sizes.key_dim, " with ", sizes.value_heads,
          " value heads of ", sizes.value_dim, " and ", sizes.taps, " taps");
  check.vector("filters", weights.filters, DType::f32, int64_t{sizes.taps} * sizes.channels());
  check.vector("decay_rates", weights.decay_rates, DType::f32, sizes.value_heads);
  check.vector("step_biases", weights.step_biases, DType::f32, sizes.value_heads);
  HB_ASSERT(weights.gates.format == Format::dense && weights.gates.rows == int64_t{2} * sizes.value_heads);
  check.on_device("gates", weights.gates.codes);
}

void check_state(const Checks& check, const Tensor& matrices, const Tensor& history, const DeltaNetSizes& sizes,
                 DType dtype) {
  check.vector("the matrices", matrices, DType::f32, matrices.rows() * sizes.value_channels() * sizes.key_dim);
  check.vector("the history", history, dtype, matrices.rows() * sizes.taps * sizes.channels());
}

}  // namespace

Tensor delta_net(Context& ctx, const Tensor& qkv, const Tensor& x, const DeltaNetWeights& weights,
                 const TokenPositions& places, const DeltaNetState& state) {
  const Checks check(ctx, "delta_net");
  const DeltaNetSizes& sizes = weights.sizes;
  const int64_t rows = qkv.rows();
  check_weights(check, weights);
  check.activations("qkv", qkv);
  check.matrix("qkv", qkv, qkv.dtype(), rows, sizes.channels());
  check.matrix("x", x, qkv.dtype(), rows, weights.gates.cols);
  check.vector("sequences", places.sequences, DType::i32, rows);
  check.vector("positions", places.positions, DType::i32, rows);
  check_state(check, state.matrices, state.history, sizes, qkv.dtype());
  if (state.matrix_trail) {
    HB_ASSERT(places.one_run && rows <= state.matrix_trail.rows());
    check_state(check, state.matrix_trail, state.history_trail, sizes, qkv.dtype());
  }

  Tensor out = ctx.empty({rows, sizes.value_channels()}, qkv.dtype());
  const auto& kernels = kernels::backend(ctx);
  const kernels::DeltaNetCall call{qkv, weights, places, state, out};
  if (rows == 0 || kernels.try_delta_step(ctx, call, x)) return out;
  const Tensor gates = linear(ctx, prepare(ctx, RowSource::plain(x)), weights.gates, {},
                              ctx.empty({rows, weights.gates.rows}, DType::f32));
  const Tensor convolved = ctx.empty(qkv.shape(), qkv.dtype());
  kernels.delta_convolve(ctx, call, convolved);
  kernels.delta_rule(ctx, call, convolved, gates);
  return out;
}

}  // namespace halfbyte::ops
