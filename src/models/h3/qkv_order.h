// MiniMax's shards interleave the rows of q, k and v by head, and ComfyUI's files hold three bands. Names and shapes
// are the same, and the wrong order gives noise without an error.
#pragma once

#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "models/h3/modules.h"

namespace halfbyte::models::h3 {

struct QkvVerdict {
  std::optional<QkvOrder> order;  ///< absent if nothing tells
  std::string reason;
  bool is_assumed = false;  ///< the order is merely the usual one for such a file
};

/// Weighs what the files declare against the statistics of their weights. `chosen` overrules both; without it, a
/// contradiction throws.
QkvVerdict judge_qkv_order(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen);
/// Throws, asking for --qkv-order, unless `verdict` has an order.
QkvOrder require_qkv_order(const io::Checkpoint& checkpoint, const QkvVerdict& verdict);

/// Says in the header of a file to be written that its rows are banded, or only assumed to be.
void declare_banded(io::Metadata& metadata, bool is_assumed);

bool has_minimax_config(const io::Checkpoint& checkpoint);
/// True if the checkpoint has a denoiser's first and last layers, under the original names.
bool has_both_ends(const io::Checkpoint& checkpoint);

/// The rows of a head if `layer` is a fused q, k and v with a norm beside it that shows them; else 0.
int64_t qkv_head_rows(const io::Checkpoint& checkpoint, std::string_view layer);

}  // namespace halfbyte::models::h3
