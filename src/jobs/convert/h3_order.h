// MiniMax-H3's original files interleave q, k and v by head, and only their config says so. ComfyUI wants three bands,
// which is also what a file without that config is taken to have.
#pragma once

#include <cstdint>

#include "io/checkpoint_writer.h"

namespace halfbyte::jobs {

/// Part of a full H3 model. Nothing tells the order of its rows, but ComfyUI's markers would vouch for bands.
bool is_h3_extract(const io::Checkpoint& source);

/// Whether `output` needs the rows of `source` put in bands. Throws if it would state an order that is in doubt.
bool needs_qkv_bands(const io::Checkpoint& source, const io::CheckpointPlan& output);

/// The rows of a head, if `layer` is a fused q, k and v; else 0.
int64_t qkv_head_rows(const io::Checkpoint& source, const io::StoredLayer& layer);

}  // namespace halfbyte::jobs
