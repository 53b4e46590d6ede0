// The canvas of a clip, and the pictures that its first and last frames are held to.
#pragma once

#include <cstdint>
#include <optional>

#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {

struct Canvas {
  int64_t width = 0;
  int64_t height = 0;
};

/// The sides that are given, with the others in the proportions of `like`. With neither, H3's usual size: a short side
/// of 768, and no more pixels than 1344 x 768. Sides that are worked out are multiples of 32.
Canvas choose_canvas(std::optional<int64_t> width, std::optional<int64_t> height, Canvas like = {16, 9});

/// The draws of `torch.randn` from a fresh CPU generator, for 16 values or more.
Tensor torch_normal(const Shape& shape, uint32_t seed);

/// A keyframe's clean latents, f32 [1, channels, 1, h, w]. H3 was released with a draw from the posterior that is the
/// same in every run; `noise` replaces it.  picture: u8 [height, width, 3]
Tensor encode_keyframe(models::h3_vae::VideoEncoder& encoder, const models::h3_vae::VideoConfig& config,
                       const Tensor& picture, const Tensor& noise = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
