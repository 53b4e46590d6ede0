// The pictures that a clip's first and last frames are held to.
#pragma once

#include <cstdint>

#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {

/// The draws of `torch.randn` from a fresh CPU generator, for 16 values or more.
Tensor torch_normal(const Shape& shape, uint32_t seed);

/// A keyframe's clean latents, f32 [1, channels, 1, h, w]. H3 was released with a draw from the posterior that is the
/// same in every run; `noise` replaces it.  picture: u8 [height, width, 3]
Tensor encode_keyframe(models::h3_vae::VideoEncoder& encoder, const models::h3_vae::VideoConfig& config,
                       const Tensor& picture, const Tensor& noise = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
