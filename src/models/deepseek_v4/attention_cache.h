#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/indexed_attention.h"
#include "models/deepseek_v4/config.h"
#include "nn/probe.h"

namespace halfbyte::models::deepseek_v4 {

/// What one attention layer remembers of several sequences, in the context's dtype or, with `fp8_cache`, in FP8.
///
/// Only the compressed rows and the indexer's keys grow. The window is a ring and the open blocks are running sums.
class AttentionCache {
 public:
  /// What one compressor keeps.
  struct Compressed {
    RowPages rows;  ///< capacity / ratio for each sequence in turn, and at least one
    Tensor open;    ///< f32 [sequences, open rows, 3, width]: the softmax so far of each row that is not yet closed
  };

  /// It holds nothing until it is resized.
  AttentionCache(Config config, LayerConfig layer, int64_t sequences);

  /// Positions that each sequence has room for.
  int64_t capacity() const { return capacity_; }
  /// Makes room for `capacity` positions and keeps what they hold, also if that fails.
  void resize(Context& ctx, int64_t capacity);
  int64_t bytes() const;
  int64_t bytes_for(const Context& ctx, int64_t capacity) const;
  /// These are as in `nn::Cache`.
  void copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) const;
  std::vector<Tensor> running_state(int64_t sequence) const;

  int64_t sequences() const { return sequences_; }
  /// `Config::window` rows for each sequence in turn; position p is at p % window.
  const RowPages& window() const { return window_; }
  const Compressed& compressed() const { return compressed_; }
  const Compressed& index_keys() const { return index_keys_; }

 private:
  RowFormat row_format(const Context& ctx) const;
  RowFormat key_format(const Context& ctx) const;
  Shape open_shape(const RowFormat& format) const;
  int64_t rows_for(int64_t capacity) const;
  Compressed resized(Context& ctx, const RowFormat& format, int64_t capacity, const Compressed& part) const;

  Config config_;
  LayerConfig layer_;
  int64_t sequences_;
  int64_t capacity_ = 0;
  RowPages window_;
  Compressed compressed_;
  Compressed index_keys_;
};

// Stages that exist only inside the cache or a kernel, rebuilt on the host for a probe that wants them.

/// Shows the step's window rows as "kv", and stores their replacement if there is one.
void watch_window(Context& ctx, const nn::Probe& probe, const CacheUpdate& update, const VisibleRows& visible);

/// Likewise for the rows of `compressor` that the step has closed.
void watch_closed_rows(Context& ctx, const nn::Probe& probe, std::string_view stage, const TokenPositions& places,
                       const Compressor& compressor);

/// Shows "index_scores".
void watch_scores(Context& ctx, const nn::Probe& probe, const IndexQuery& query);

/// Shows `choices` as "index_mask".
void watch_mask(Context& ctx, const nn::Probe& probe, const Tensor& choices, const Tensor& spans);

}  // namespace halfbyte::models::deepseek_v4
