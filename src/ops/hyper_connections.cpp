#include "ops/hyper_connections.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {

Collapsed collapse_streams(Context& ctx, const Tensor& streams, const HyperConnection& connection) {
  const Checks check(ctx, "collapse_streams");
  const StreamRule& rule = connection.rule;
  check.activations("streams", streams);
  require(rule.streams >= 1 && rule.streams <= kMostStreams && streams.cols() % rule.streams == 0,
          "collapse_streams: ", streams.cols(), " columns are not ", rule.streams, " streams, or those are more than ",
          kMostStreams);
  const int64_t outputs = rule.streams + (connection.mixes() ? rule.mixing_size() : 0);
  check.matrix("projection", connection.projection.codes, DType::f32, outputs, streams.cols());
  check.vector("base", connection.base, DType::f32, outputs);
  check.vector("scale", connection.scale, DType::f32, connection.mixes() ? 3 : 1);

  Collapsed out{ctx.empty({streams.rows(), streams.cols() / rule.streams}, streams.dtype()),
                connection.mixes() ? ctx.empty({streams.rows(), rule.mixing_size()}, DType::f32) : Tensor()};
  if (streams.rows() > 0) kernels::backend(ctx).hyper_collapse(ctx, streams, connection, out.x, out.mixing);
  return out;
}

Tensor spread_over_streams(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing) {
  const Checks check(ctx, "spread_over_streams");
  check.activations("y", y);
  const int64_t count = streams.cols() / y.cols();
  HB_ASSERT(count >= 1 && count <= kMostStreams);
  check.matrix("streams", streams, y.dtype(), y.rows(), count * y.cols());
  check.matrix("mixing", mixing, DType::f32, y.rows(), count + count * count);
  Tensor out = ctx.empty({streams.rows(), streams.cols()}, y.dtype());
  if (y.rows() > 0) kernels::backend(ctx).hyper_spread(ctx, streams, y, mixing, out);
  return out;
}

}  // namespace halfbyte::ops
