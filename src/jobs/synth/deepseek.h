#pragma once

#include "jobs/synth/synth.h"

namespace halfbyte::jobs {

/// In NVFP4 and bf16 these have transformers' names. MXFP4 gives DeepSeek's own dialect, with FP8 outside the experts.
SynthInventory describe_deepseek_v4(const Json& config, const SynthOptions& options);
SynthInventory describe_deepseek_v4_pro(int64_t layers, const SynthOptions& options);
SynthInventory describe_deepseek_v4_flash(int64_t layers, const SynthOptions& options);

}  // namespace halfbyte::jobs
