// MiniMax-H3's denoiser as a family, and its presets. h3_vae/ and qwen_vl/ are the other parts of its pipeline.
#pragma once

#include "models/family.h"
#include "models/h3/config.h"

namespace halfbyte::models::h3 {

/// `Family::arrange` for every part of H3, which ComfyUI knows by their tensors' names alone. Any output says truly
/// how its QKV rows run, or this throws.
bool arrange(const io::Checkpoint& source, std::optional<io::Dialect> dialect, std::optional<io::QkvOrder> qkv_order,
             io::ArrangedPlan& plan);

StageTable stages();
std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request);

std::vector<Preset> presets();

/// A few megabytes, with the real head size, latent channels and layout.
inline constexpr Config kTinyH3{
    .hidden = 256, .blocks = 4, .refiner_blocks = 1, .heads = 3, .ffn = 512, .text_width = 64};

/// A pruned ComfyUI file of these sizes. Each block moves its input by about a tenth, and attention's logits have
/// unit deviation.
SynthModel describe_h3(const Config& config);
/// A ComfyUI LoRA on the four layers of every block, whose update is about a tenth of `describe_h3`'s weights.
SynthModel describe_h3_lora(const Config& config, int64_t rank);

}  // namespace halfbyte::models::h3
