#include "jobs/h3/video/keyframes.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

constexpr uint32_t kPosteriorSeed = 42;

}  // namespace

// PyTorch fills the tensor with uniform values, and then turns each run of 16 into 8 Box-Muller pairs. A last run that
// is not whole is drawn again, overlapping the one before it.
Tensor torch_normal(const Shape& shape, uint32_t seed) {
  constexpr int64_t kRun = 16;
  Tensor draws = Tensor::empty(shape, DType::f32);
  const int64_t count = draws.size();
  require(count >= kRun, "a keyframe's latents have ", count, " values, but its noise needs ", kRun, " or more");
  std::mt19937 bits(seed);
  const auto uniform = [&] { return static_cast<float>(bits() & 0xFFFFFFU) * 0x1p-24F; };
  const auto make_normal = [](float* run) {
    for (int64_t j = 0; j < kRun / 2; ++j) {
      const float radius = std::sqrt(-2 * std::log(1 - run[j]));
      const float angle = 2 * std::numbers::pi_v<float> * run[j + kRun / 2];
      run[j] = radius * std::cos(angle);
      run[j + kRun / 2] = radius * std::sin(angle);
    }
  };
  auto* values = draws.data<float>();
  std::generate_n(values, count, uniform);
  for (int64_t first = 0; first + kRun <= count; first += kRun) make_normal(values + first);
  if (count % kRun != 0) {
    std::generate_n(values + count - kRun, kRun, uniform);
    make_normal(values + count - kRun);
  }
  return draws;
}

Tensor encode_keyframe(models::h3_vae::VideoEncoder& encoder, const models::h3_vae::VideoConfig& config,
                       const Tensor& picture, const Tensor& noise, const Progress& progress) {
  const Tensor moments = encoder.moments(picture.reshape({1, picture.dim(0), picture.dim(1), 3}), progress);
  Shape shape{config.latent_channels, 1, moments.dim(2), moments.dim(3)};
  require(!noise || noise.shape() == shape, "the posterior's noise is ", noise.shape(), ", but must be ", shape);
  const Tensor latents = sampled_latents(config, moments, noise ? noise : torch_normal(shape, kPosteriorSeed));
  shape.insert(shape.begin(), 1);
  return latents.reshape(shape);
}

}  // namespace halfbyte::jobs
