#pragma once

#include <cstdint>
#include <vector>

#include "core/json.h"

namespace halfbyte::models::deepseek_v4 {

/// A layer with this ratio is CSA: overlapping blocks and an indexer. With 0 it only slides; with any other it is HCA.
constexpr int64_t kCsaRatio = 4;

/// RoPE's angles are position * theta^(-2i / rope_dim), with YaRN's ramp if `factor` is not 1. There is no magnitude.
struct RopeConfig {
  double theta = 0;
  double factor = 1;
  double original_positions = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  ///< the ramp's ends are rounded outwards to whole pairs
};

struct LayerConfig {
  int64_t ratio = 0;    ///< tokens for each compressed row
  bool hashed = false;  ///< the token's id chooses its experts

  bool compresses() const { return ratio > 0; }
  bool has_indexer() const { return ratio == kCsaRatio; }
};

/// The sizes of a DeepSeek-V4 model.
struct Config {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;
  float eps = 0;
  bool tied = false;  ///< the head is the embedding matrix
  std::vector<LayerConfig> layers;

  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t rope_dim = 0;  ///< the last values of a head, which turn in adjacent pairs
  int64_t query_rank = 0;
  int64_t output_groups = 0;
  int64_t output_rank = 0;  ///< of each group
  int64_t window = 0;       ///< counting the query's own token
  int64_t index_heads = 0;
  int64_t index_head_dim = 0;
  int64_t index_topk = 0;
  RopeConfig sliding_rope;     ///< of layers that do not compress
  RopeConfig compressed_rope;  ///< of all the others

  int64_t streams = 0;  ///< residual streams of each token
  int64_t sinkhorn_rounds = 0;
  float stream_eps = 0;

  int64_t experts = 0;
  int64_t experts_per_token = 0;
  int64_t intermediate = 0;  ///< of a routed expert, and of the shared one
  float routed_scale = 0;
  float swiglu_limit = 0;  ///< infinite for no clamp

  const RopeConfig& rope(const LayerConfig& layer) const { return layer.compresses() ? compressed_rope : sliding_rope; }

  /// Reads and checks a `config.json` in DeepSeek's spelling or transformers', with the defaults of the latter.
  static Config read(const Json& config);
};

}  // namespace halfbyte::models::deepseek_v4
