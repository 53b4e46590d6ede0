#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/json.h"
#include "io/checkpoint.h"
#include "jobs/progress.h"

namespace halfbyte::jobs {

struct ConvertOptions {
  /// nvfp4, mxfp4, or dense for bf16. Without it, a quantised model keeps its formats and a dense one becomes NVFP4.
  std::optional<Format> format{};
  /// Without it: the source's, if that can be written; ComfyUI's for a model with no config; else compressed-tensors.
  std::optional<io::Dialect> dialect{};
  bool quantize_head = false;       ///< a tied head gets a matrix of its own
  bool quantize_embedding = false;  ///< a tied head shares it
  int64_t shard_bytes = 4'000'000'000;
  int threads = 0;
};

/// "nvfp4", "mxfp4" or "bf16".
Format parse_target_format(std::string_view text);

/// Writes `source` anew, a band of rows at a time, to a folder that appears whole or not at all. An `output` that ends
/// in ".safetensors" is a single file, which ComfyUI's dialect and bf16 allow. docs/checkpoints.md has the report's
/// keys.
Json convert(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options = {},
             const Progress& progress = {});

}  // namespace halfbyte::jobs
