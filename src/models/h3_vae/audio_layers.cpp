#include "models/h3_vae/audio_layers.h"

#include <algorithm>
#include <cmath>

#include "core/scalar.h"
#include "core/transfer.h"
#include "models/h3_vae/reading.h"
#include "nn/convolution.h"
#include "ops/elementwise.h"
#include "ops/vae.h"

namespace halfbyte::models::h3_vae {
namespace {

constexpr float kLayerNormEps = 1e-5F;

Snake make_snake(Context& ctx, const std::vector<float>& alphas, std::vector<float> betas) {
  for (float& beta : betas) beta = 1 / (beta + 1e-9F);
  return {upload(ctx, Tensor::from(alphas)), upload(ctx, Tensor::from(betas))};
}

}  // namespace

int64_t AudioLayers::bytes(const Inventory& inventory, int64_t live_values) {
  int64_t largest = 0;
  for (const Parameter& parameter : inventory.parameters) {
    // An ordinary kernel in place of a transposed one is partly zeros.
    largest =
        std::max(largest, element_count(parameter.shape) * (parameter.kind == Parameter::Kind::transposed ? 3 : 1));
  }
  return 4 * (largest + live_values) + nn::kConvolutionScratchBytes;
}

Tensor AudioLayers::vector(const std::string& name) const { return upload(ctx_, read_vector(checkpoint_, name)); }

nn::Linear AudioLayers::place(const LinearWeights& weights) const {
  nn::Linear layer(ctx_, {weights});
  upload_all(ctx_, layer.tensors());
  return layer;
}

Tensor AudioLayers::slide(const LinearWeights& weights, const Tensor& x, int64_t stride, int64_t dilation,
                          const Tensor& base) const {
  const int64_t taps = weights.matrix.cols / x.cols();
  const auto padding = static_cast<int>(ceil_div((taps - 1) * dilation + 1 - stride, 2));
  const WindowAxis axis{static_cast<int>(x.rows() / tracks_),
                        static_cast<int>(taps),
                        static_cast<int>(stride),
                        static_cast<int>(dilation),
                        padding,
                        padding};
  return nn::convolve(ctx_, place(weights), x, {.x = axis}, base);
}

Tensor AudioLayers::convolve(const std::string& name, const Tensor& x, int64_t dilation, const Tensor& base) const {
  return slide(read_convolution(checkpoint_, name, ctx_.threads()), x, 1, dilation, base);
}

Tensor AudioLayers::downsample(const std::string& name, const Tensor& x, int64_t stride) const {
  return slide(read_convolution(checkpoint_, name, ctx_.threads()), x, stride, 1, {});
}

Tensor AudioLayers::upsample(const std::string& name, const Tensor& x, int64_t stride) const {
  ThreadPool& threads = ctx_.threads();
  const Tensor kernel =
      nn::untransposed_kernel(read_kernel(checkpoint_, name, threads).to(DType::f32), stride, threads);
  const std::vector<Tensor> biases(static_cast<size_t>(stride), read_vector(checkpoint_, name + ".bias"));
  const Tensor y = slide({QuantMatrix::dense(nn::kernel_matrix(kernel, threads)), join_rows(biases)}, x, 1, 1, {});
  return y.reshape({y.rows() * stride, y.cols() / stride});
}

Tensor AudioLayers::snake(const std::string& name, const Tensor& x) const {
  const std::vector<float> alphas = read_vector(checkpoint_, name + ".alpha").floats();
  return ops::snake(ctx_, x, make_snake(ctx_, alphas, alphas));
}

Tensor AudioLayers::oversampled_snake(const std::string& name, const Tensor& x) const {
  const auto exponentials = [&](const char* parameter) {
    std::vector<float> values = read_vector(checkpoint_, name + parameter).floats();
    for (float& value : values) value = std::exp(value);
    return values;
  };
  return ops::oversampled_snake(ctx_, x, x.rows() / tracks_,
                                make_snake(ctx_, exponentials(".act.alpha"), exponentials(".act.beta")),
                                vector(name + ".upsample.filter"), vector(name + ".downsample.lowpass.filter"));
}

Tensor AudioLayers::layer_norm(const std::string& name, const Tensor& x) const {
  return ops::layer_norm(ctx_, x, vector(name + ".weight"), vector(name + ".bias"), kLayerNormEps);
}

Tensor AudioLayers::linear(const std::string& name, const Tensor& x, const Tensor& base) const {
  return linear(checkpoint_.linear(name, ctx_.threads()), x, base);
}

Tensor AudioLayers::linear(const LinearWeights& weights, const Tensor& x, const Tensor& base) const {
  return nn::convolve(ctx_, place(weights), x, {}, base);
}

Tensor transposed_items(const Tensor& x) {
  const int64_t rows = x.dim(1), cols = x.dim(2);
  Tensor result = Tensor::empty({x.rows(), cols, rows}, DType::f32);
  for (int64_t item = 0; item < x.rows(); ++item) {
    const float* source = x.row<float>(item);
    auto* target = result.row<float>(item);
    for (int64_t i = 0; i < rows * cols; ++i) target[i % cols * rows + i / cols] = source[i];
  }
  return result;
}

}  // namespace halfbyte::models::h3_vae
