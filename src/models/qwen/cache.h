#pragma once

#include <cstdint>
#include <vector>

#include "models/qwen/config.h"
#include "nn/cache.h"

namespace halfbyte::models::qwen {

/// Keys and values for the attention layers, and a state of fixed size for each delta net.
class Cache final : public nn::Cache {
 public:
  /// `config` must outlive it.
  Cache(const Config& config, int64_t sequences);

  int64_t capacity() const override { return capacity_; }
  void grow(Context& ctx, int64_t capacity) override;
  int64_t bytes() const override;
  bool can_rewind() const override { return config_.delta_layers.empty(); }
  std::vector<Tensor> running_state(int64_t sequence) const override;

  /// Each is empty for a layer of the other kind.
  KvCache past(int64_t layer) const;
  DeltaNetState state(int64_t layer) const;

 private:
  int64_t delta_layers_before(int64_t layer) const;

  const Config& config_;
  int64_t sequences_;
  int64_t capacity_ = 0;
  nn::AttentionCache attention_;
  std::vector<DeltaNetState> states_;
};

}  // namespace halfbyte::models::qwen
