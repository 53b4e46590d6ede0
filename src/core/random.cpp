#include "core/random.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace halfbyte {

Random Random::fork(std::string_view name) const {
  uint64_t seed = key_;
  for (const char letter : name) seed = mix(seed + kGoldenRatio + static_cast<unsigned char>(letter));
  return Random(seed);
}

float Random::normal(uint64_t index) const {
  // Box-Muller on the two halves of one draw. The radius never sees 0.
  const uint64_t draw = bits(index);
  const float radius = std::sqrt(-2 * std::log((static_cast<float>(draw >> 32) + 0.5F) * 0x1p-32F));
  return radius * std::cos(static_cast<float>(draw & 0xFFFFFFFFU) * 0x1p-31F * std::numbers::pi_v<float>);
}

Tensor Random::normal_tensor(Shape shape, float deviation) const {
  Tensor tensor = Tensor::empty(std::move(shape), DType::f32);
  auto* values = tensor.data<float>();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) values[i] = deviation * normal(static_cast<uint64_t>(i));
  return tensor;
}

}  // namespace halfbyte
