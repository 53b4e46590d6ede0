// LayerNorm and GELU, for the models around H3's denoiser.
#pragma once

#include <cmath>

#include "core/scalar.h"
#include "kernels/tiers.h"

namespace halfbyte {

enum class Gelu : uint8_t { tanh, erf };

HB_HD float gelu_of(float x, Gelu kind) {
  constexpr float kRootHalf = 0.70710678F;
  constexpr float kRootTwoOverPi = 0.79788456F;
  const float odd = kind == Gelu::erf ? erff(x * kRootHalf) : tanhf(kRootTwoOverPi * (x + 0.044715F * x * x * x));
  return 0.5F * x * (1 + odd);
}

namespace kernels {

class LayerNormKernels {
 public:
  static const LayerNormKernels& on_cpu(Tier tier);
  static const LayerNormKernels& on_gpu(Tier tier);
  virtual ~LayerNormKernels() = default;

  virtual void layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                          const Tensor& out) const = 0;
  virtual void gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const = 0;
};

}  // namespace kernels
}  // namespace halfbyte
