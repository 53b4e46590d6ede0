// A rough picture of video latents without the decoder: one pixel for each, as a linear function of its channels.
#pragma once

#include "jobs/h3/sample/sample.h"

namespace halfbyte::jobs {

/// Random colours at every scale, u8 [1, side, side, 3], from whose latents that function can be fitted.
Tensor palette_picture(int64_t pixels_per_latent);

/// f32 [3, channels + 1]: for each colour its weights and its offset, by ridge regression.
/// latents: [1, channels, 1, height, width] of `picture`
Tensor fit_palette(const Tensor& picture, const Tensor& latents);

/// Up to 12 latent frames, evenly spread, in rows of four: u8 [height, width, 3].
Tensor contact_sheet(const Estimate& estimate, const Tensor& palette);

}  // namespace halfbyte::jobs
