// PEFT's `target_parameters`: LoRAs on transformers' routers and stacks of experts, which are no linear modules there.
#pragma once

#include <vector>

#include "io/lora_scale.h"

namespace halfbyte::io {

/// Throws unless `targets` lists only such parameters.
void check_target_parameters(const LoraSetting& targets);

/// Removes the modules that adapt one, and returns them under their parameters' names.
std::vector<LoraModule> take_parameter_modules(LoraFile& lora);

/// One of those as scaled modules of linear layers: the router, or `experts.N.down_proj` and the like.
std::vector<LoraModule> as_linear_modules(LoraModule module, LoraScales& scales, const LoraSettings& settings);

}  // namespace halfbyte::io
