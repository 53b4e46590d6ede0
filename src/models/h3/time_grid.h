// The full model's time features at equal steps of t, which an AdaLN LoRA needs to run on a pruned model.
#pragma once

#include <string>
#include <vector>

#include "models/h3/reader.h"

namespace halfbyte::models::h3 {

/// f32 [levels, width], from a file that holds `silu_t_emb_grid`, or computed from a full denoiser.
Tensor read_time_grid(const std::string& path);

/// The first such file or folder in or just below `folders` that suits `model` and has `width` features; or nothing.
std::string find_time_grid(const std::vector<std::string>& folders, const Reader& model, int64_t width);

/// Only its name tells the denoiser for references from the one for prompts and keyframes.
bool is_named_for_references(std::string name);

}  // namespace halfbyte::models::h3
