#include "kernels/layer_norm.h"

#include <numeric>

#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

class ReferenceLayerNorm final : public LayerNormKernels {
  void layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                  const Tensor& out) const override {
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

  void gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const override {
    ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
      std::vector<float> values = load_row(x, row);
      for (float& value : values) value = gelu_of(value, kind);
      store_row(values, out, row);
    });
  }
};

}  // namespace

const LayerNormKernels& LayerNormKernels::on_cpu(Tier /*tier*/) {
  static const ReferenceLayerNorm kKernels;
  return kKernels;
}

}  // namespace halfbyte::kernels
