#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/hadamard.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {

using namespace reference;

void Reference::embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const {
  QuantMatrix stored = table;
  stored.rotation_group = 0;
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values(out.cols());
    stored.dequantize_row(ids.data<int32_t>()[row], values.data());
    store_row(values, out, row);
  });
}

void Reference::map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const {
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    for (float& value : values) value = function == Unary::silu ? silu(value) : value;
    store_row(values, out, row);
  });
}

void Reference::rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const {
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    halfbyte::rotate_groups(values.data(), out.cols(), group);
    store_row(values, out, row);
  });
}

void Reference::add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const {
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(y, row);
    const std::vector<float> base = load_row(residual.base, row);
    const std::vector<float> gate = residual.gate ? load_row(residual.gate, residual.table_rows.data<int32_t>()[row])
                                                  : std::vector<float>(out.cols(), 1);
    for (int64_t k = 0; k < out.cols(); ++k) values[k] = add_gated(base[k], gate[k], values[k], RoundTo{out.dtype()});
    store_row(values, out, row);
  });
}

void Reference::layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                           const Tensor& out) const {
  const int64_t cols = x.cols();
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(cols);
    for (float& value : values) value = static_cast<float>(value - mean);
    const float scale = inverse_rms(values.data(), cols, eps);
    for (int64_t k = 0; k < cols; ++k) values[k] = values[k] * scale * gain.data<float>()[k] + bias.data<float>()[k];
    store_row(values, out, row);
  });
}

void Reference::gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const {
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    for (float& value : values) value = gelu_of(value, kind == Gelu::erf);
    store_row(values, out, row);
  });
}

void Reference::l1_distances(Context& ctx, const Tensor& x, const Tensor& y, const Tensor& out) const {
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    const std::vector<float> xs = load_row(x, row);
    const std::vector<float> ys = load_row(y, row);
    double distance = 0;
    double size = 0;
    for (size_t k = 0; k < xs.size(); ++k) {
      distance += std::abs(xs[k] - ys[k]);
      size += std::abs(ys[k]);
    }
    store_row({static_cast<float>(distance), static_cast<float>(size)}, out, row);
  });
}

}  // namespace halfbyte::kernels
