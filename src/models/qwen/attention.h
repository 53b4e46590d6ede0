#pragma once

#include <memory>

#include "models/qwen/mixer.h"
#include "models/qwen/reader.h"

namespace halfbyte::models::qwen {

/// Causal grouped-query attention over the last `window` positions, or over all for 0. Reads "self_attn.*".
std::unique_ptr<Mixer> read_attention(const Reader& reader, int64_t window);

}  // namespace halfbyte::models::qwen
