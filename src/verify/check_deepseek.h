#pragma once

#include "verify/check.h"

namespace halfbyte::jobs {

/// `check` for DeepSeek-V4. Each layer runs by itself, between the embedding and the head where the checkpoint holds
/// them. The report gains `choices`, and under `trials` each layer's sinks, cosines, top tokens and notes.
Json check_deepseek(const io::Checkpoint& checkpoint, const Choices& choices, const CheckOptions& options,
                    const Progress& progress);

}  // namespace halfbyte::jobs
