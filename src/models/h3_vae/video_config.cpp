#include "models/h3_vae/video_config.h"

#include "core/scalar.h"
#include "models/h3_vae/inventory.h"

namespace halfbyte::models::h3_vae {

int64_t VideoConfig::space_ratio() const { return element_count(space_strides); }
int64_t VideoConfig::time_ratio() const { return element_count(time_strides); }
int64_t VideoConfig::patch_values() const { return kColours * time_ratio() * space_ratio() * space_ratio(); }
int64_t VideoConfig::clip_latents() const { return ceil_div(clip_frames, time_ratio()); }

int64_t VideoConfig::frames_of(int64_t latent_frames) const {
  const int64_t missing_frames = clip_latents() * time_ratio() - clip_frames;
  return latent_frames * time_ratio() - ceil_div(latent_frames, clip_latents()) * missing_frames;
}

int64_t VideoConfig::latents_of(int64_t frames) const {
  return frames == 1 ? 1 : ceil_div(frames, clip_frames) * clip_latents() - dropped_latents;
}

}  // namespace halfbyte::models::h3_vae
