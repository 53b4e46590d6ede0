#pragma once

#include "models/qwen/config.h"
#include "nn/attention_cache.h"

namespace halfbyte::models::qwen {

/// Keys and values for the attention layers, and a state of fixed size for each delta net.
class Cache final : public nn::Cache {
 public:
  /// `config` must outlive it. A draft head's layer comes after the model's own.
  Cache(const Config& config, int64_t sequences, bool has_draft_layer = false);

  int64_t bytes() const override { return attention_.bytes() + states_.matrices.bytes() + states_.history.bytes(); }
  int64_t bytes_for(const Context& ctx, std::span<const nn::Extent> extents) const override;
  void arrange(Context& ctx, std::span<const nn::Extent> extents, int64_t most_bytes) override;
  void copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) override {
    attention_.copy_prefix(ctx, source, target, length);
  }

  bool can_rewind() const override { return config_.delta_layers.empty(); }
  std::vector<Tensor> running_state(int64_t sequence) const override { return states_.entry(sequence); }

  bool takes_tentative_rows() const override { return true; }
  bool reserve_tentative_rows(Context& ctx, int64_t rows) override;
  void keep_tentative_rows(Context& ctx, int64_t sequence, int64_t rows) override;

  /// This and `state` are empty for a layer of the other kind.
  KvCache past(int64_t layer) const;
  DeltaNetState state(int64_t layer, bool is_tentative) const;

 private:
  /// Each tensor has a row for each delta net, so that one copy moves an entry of all.
  struct States {
    int64_t entries = 0;
    Tensor matrices{};
    Tensor history{};

    std::vector<Tensor> entry(int64_t index) const;
  };

  int64_t state_bytes(const Context& ctx) const;
  States make_states(const Context& ctx, int64_t entries) const;
  int64_t delta_layers_before(int64_t layer) const;

  const Config& config_;
  int64_t sequences_;
  nn::AttentionCache attention_;
  States states_;
  States trail_;
};

}  // namespace halfbyte::models::qwen
