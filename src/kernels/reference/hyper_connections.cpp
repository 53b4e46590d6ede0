// Nearly all the work is the projection, which goes to the context's own linear kernel; so this serves every CPU.
#include "kernels/hyper_connections.h"

#include "kernels/backend.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

/// sum += weight * values
void accumulate(std::vector<float>& sum, float weight, const float* values) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += weight * values[i];
}

}  // namespace

void Reference::hyper_collapse(Context& ctx, const Tensor& streams, const HyperConnection& connection,
                               const Tensor& out, const Tensor& mixing) const {
  const StreamRule& rule = connection.rule;
  const Tensor wide = streams.to(DType::f32);
  const Tensor projected = ctx.empty({wide.rows(), connection.projection.rows}, DType::f32);
  linear(ctx, {{Recipe::wide, DType::f32, wide.rows(), wide.cols(), wide}, connection.projection, {}, projected});
  const auto* base = connection.base.data<float>();
  const auto* scale = connection.scale.data<float>();
  ctx.threads().run(wide.rows(), [&](int64_t row, int /*worker*/) {
    const auto* values = wide.row<float>(row);
    auto* z = projected.row<float>(row);
    const float inverse = inverse_rms(values, wide.cols(), rule.norm_eps);
    for (int64_t i = 0; i < projected.cols(); ++i) z[i] *= inverse;
    std::vector<float> x(out.cols());
    for (int i = 0; i < rule.streams; ++i)
      accumulate(x, logistic(z[i] * scale[0] + base[i]) + rule.eps, values + i * out.cols());
    store_row(x, out, row);
    if (mixing) compute_mixing<kMostStreams>(rule, rule.streams, z, base, scale, mixing.row<float>(row));
  });
}

void Reference::hyper_spread(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing,
                             const Tensor& out) const {
  const int64_t width = y.cols();
  const int64_t count = streams.cols() / width;
  ctx.threads().run(y.rows(), [&](int64_t row, int /*worker*/) {
    const std::vector<float> before = load_row(streams, row);
    const std::vector<float> added = load_row(y, row);
    const auto* post = mixing.row<float>(row);
    for (int64_t j = 0; j < count; ++j) {
      std::vector<float> after(width);
      accumulate(after, post[j], added.data());
      for (int64_t i = 0; i < count; ++i) accumulate(after, post[count + i * count + j], &before[i * width]);
      store_row(after, out.slice_cols(j * width, (j + 1) * width), row);
    }
  });
}

}  // namespace halfbyte::kernels
