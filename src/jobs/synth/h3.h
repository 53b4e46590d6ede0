#pragma once

#include "jobs/synth/synth.h"
#include "models/h3/config.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

/// A few megabytes, with the real head size, latent channels and layout.
inline constexpr h3::Config kTinyH3{
    .hidden = 256, .blocks = 4, .refiner_blocks = 1, .heads = 3, .ffn = 512, .text_width = 64};

/// A pruned ComfyUI file of these sizes. Each block moves its input by about a tenth, and attention's logits have
/// unit deviation.
SynthInventory describe_h3(const h3::Config& config);

/// A ComfyUI LoRA on the four layers of every block, whose update is about a tenth of `describe_h3`'s weights.
SynthInventory describe_h3_lora(const h3::Config& config, int64_t rank);

}  // namespace halfbyte::jobs
