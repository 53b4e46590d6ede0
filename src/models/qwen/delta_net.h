#pragma once

#include <memory>

#include "models/qwen/mixer.h"
#include "models/qwen/reader.h"

namespace halfbyte::models::qwen {

/// Qwen3.5's gated delta net. Reads "linear_attn.*".
std::unique_ptr<Mixer> read_delta_net(const Reader& reader);

/// The part of it that `ops::delta_net` takes.
DeltaNetWeights read_delta_rule(const Reader& reader);

}  // namespace halfbyte::models::qwen
