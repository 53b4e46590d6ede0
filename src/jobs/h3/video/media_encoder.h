// From pictures, clips and sounds to the denoiser's latents.
#pragma once

#include "jobs/h3/video/clip_decoder.h"

namespace halfbyte::jobs {

/// Media on their way to latents.
struct Encoding {
  Media media{};
  bool is_sampled = false;   ///< as diffusers has keyframes and references; otherwise the mean, as in ComfyUI
  Tensor posterior_noise{};  ///< in place of the usual draws, for a trace's case
};

/// Zeros, shaped as the latents of `media`. Throws if a VAE cannot encode.
h3::Latents blank_latents(const ClipDecoder& vaes, const Media& media);

/// A bound on the device memory of `encode_media`.
int64_t encoding_bytes(const ClipDecoder& vaes, const Media& media);

/// Each VAE is loaded once, and equal media are encoded once.
std::vector<h3::Latents> encode_media(const ClipDecoder& vaes, const std::vector<Encoding>& work,
                                      const Progress& progress);

/// `torch.randn(shape)` on the CPU after `torch.manual_seed(seed)`, to within float rounding.
Tensor torch_normal(const Shape& shape, uint32_t seed);

}  // namespace halfbyte::jobs
