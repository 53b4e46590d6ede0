#pragma once

#include <cstdint>
#include <vector>

#include "core/json.h"
#include "models/qwen/rope.h"

namespace halfbyte::models::qwen {

/// The sizes and switches of a Llama or Qwen3 model.
struct Config {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  float eps = 0;
  bool head_norms = false;  ///< each head of q and k is normalised before RoPE
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied = false;             ///< the head is the embedding matrix
  std::vector<int64_t> windows;  ///< for each layer, the positions that it looks over; 0 for all
  Rope rope;

  int64_t layers() const { return static_cast<int64_t>(windows.size()); }

  /// Reads and checks a `config.json`, with transformers' defaults for what it leaves out. A multimodal model's
  /// gives its text model.
  static Config read(const Json& whole);
};

}  // namespace halfbyte::models::qwen
