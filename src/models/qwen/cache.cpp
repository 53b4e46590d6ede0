#include "models/qwen/cache.h"

#include <algorithm>

namespace halfbyte::models::qwen {

Cache::Cache(const Config& config, int64_t sequences)
    : config_(config),
      sequences_(sequences),
      attention_({config.layers() - std::ssize(config.delta_layers), sequences, config.key_heads, config.head_dim}) {}

void Cache::grow(Context& ctx, int64_t capacity) {
  const DeltaNetSizes& sizes = config_.delta;
  while (states_.size() < config_.delta_layers.size()) {
    states_.push_back(
        {Tensor::empty({sequences_, sizes.value_heads, sizes.key_dim, sizes.value_dim}, DType::f32, ctx.device()),
         Tensor::empty({sequences_, sizes.taps, sizes.channels()}, ctx.dtype(), ctx.device())});
  }
  if (std::ssize(states_) < config_.layers()) attention_.grow(ctx, capacity);
  capacity_ = capacity;
}

int64_t Cache::bytes() const {
  int64_t total = attention_.bytes();
  for (const DeltaNetState& state : states_) total += state.matrices.bytes() + state.history.bytes();
  return total;
}

std::vector<Tensor> Cache::running_state(int64_t sequence) const {
  std::vector<Tensor> views;
  for (const DeltaNetState& state : states_) {
    for (const Tensor& all : {state.matrices, state.history}) views.push_back(all.slice_rows(sequence, sequence + 1));
  }
  return views;
}

KvCache Cache::past(int64_t layer) const {
  return config_.is_delta_layer(layer) ? KvCache{} : attention_.layer(layer - delta_layers_before(layer));
}

DeltaNetState Cache::state(int64_t layer) const {
  return config_.is_delta_layer(layer) ? states_.at(static_cast<size_t>(delta_layers_before(layer))) : DeltaNetState{};
}

int64_t Cache::delta_layers_before(int64_t layer) const {
  return std::ranges::lower_bound(config_.delta_layers, layer) - config_.delta_layers.begin();
}

}  // namespace halfbyte::models::qwen
