// Variants of LoRA whose files look like any other, but which are not W x + scale * B A x.
#pragma once

#include "io/lora.h"

namespace halfbyte::io {

/// Throws, naming the setting, if one asks for more than a side branch on the unchanged model.
void refuse_variants(const LoraSettings& settings);

/// Throws if the file has a module that its own PEFT config leaves out, and that PEFT would therefore not load.
void refuse_excluded_modules(const LoraFile& lora);

}  // namespace halfbyte::io
