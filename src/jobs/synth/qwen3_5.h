// Qwen3.5's text model under its multimodal names, without the vision tower and the draft head.
#pragma once

#include "jobs/synth/synth.h"

namespace halfbyte::jobs {

struct Qwen35Sizes {
  int64_t hidden;
  int64_t intermediate;
  int64_t query_heads;
  int64_t key_heads;
  int64_t delta_key_heads;
  int64_t delta_value_heads;
  int64_t vocabulary;
};

constexpr Qwen35Sizes kQwen27b{5120, 17408, 24, 4, 16, 48, 248320};

/// Every fourth layer has attention, and the others a delta net.
SynthInventory describe_qwen3_5(const Qwen35Sizes& sizes, int64_t layers);

}  // namespace halfbyte::jobs
