#pragma once

#include "jobs/synth/synth.h"

namespace halfbyte::jobs {

/// A folder like ComfyUI's `models`, with every part that `video` needs and a tokenizer of single bytes.
/// `options.layers` cuts the denoiser and the text encoder, and `options.format` is that of their large matrices.
SynthResult synth_h3_pipeline(const std::string& output, const SynthOptions& options, const Progress& progress);
/// The same in a few megabytes.
SynthResult synth_tiny_h3_pipeline(const std::string& output, const SynthOptions& options, const Progress& progress);

}  // namespace halfbyte::jobs
