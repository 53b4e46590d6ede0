#pragma once

#include <memory>

#include "models/qwen/mixer.h"
#include "models/qwen/reader.h"

namespace halfbyte::models::qwen {

/// Causal grouped-query attention over the last `window` positions, or over all for 0. Reads "self_attn.*".
std::unique_ptr<Mixer> read_attention(const Reader& reader, int64_t window);

/// q_proj. A gated one is stored as each head's query and then its gate; this has all queries and then all gates.
LinearWeights read_queries(const Reader& reader);

}  // namespace halfbyte::models::qwen
