#include "models/qwen/cache.h"

#include <algorithm>

namespace halfbyte::models::qwen {
namespace {

int64_t matrix_values(const DeltaNetSizes& sizes) { return int64_t{sizes.value_channels()} * sizes.key_dim; }
int64_t history_values(const DeltaNetSizes& sizes) { return int64_t{sizes.taps} * sizes.channels(); }

}  // namespace

Cache::Cache(const Config& config, int64_t sequences, bool has_draft_layer)
    : config_(config),
      sequences_(sequences),
      attention_({config.layers() - std::ssize(config.delta_layers) + (has_draft_layer ? 1 : 0), sequences,
                  config.key_heads, config.head_dim}) {}

std::vector<Tensor> Cache::States::entry(int64_t index) const {
  if (entries == 0) return {};
  const auto of = [&](const Tensor& all) {
    return all.slice_cols(all.cols() / entries * index, all.cols() / entries * (index + 1));
  };
  return {of(matrices), of(history)};
}

int64_t Cache::state_bytes(const Context& ctx) const {
  return sequences_ * std::ssize(config_.delta_layers) *
         (matrix_values(config_.delta) * element_bytes(DType::f32) +
          history_values(config_.delta) * element_bytes(ctx.dtype()));
}

Cache::States Cache::make_states(const Context& ctx, int64_t entries) const {
  const int64_t layers = std::ssize(config_.delta_layers);
  return {entries, Tensor::empty({layers, entries * matrix_values(config_.delta)}, DType::f32, ctx.device()),
          Tensor::empty({layers, entries * history_values(config_.delta)}, ctx.dtype(), ctx.device())};
}

int64_t Cache::bytes_for(const Context& ctx, std::span<const nn::Extent> extents) const {
  return attention_.bytes_for(ctx, extents) + state_bytes(ctx);
}

void Cache::arrange(Context& ctx, std::span<const nn::Extent> extents, int64_t most_bytes) {
  if (!can_rewind() && states_.entries == 0) states_ = make_states(ctx, sequences_);
  attention_.arrange(ctx, extents, most_bytes - state_bytes(ctx));
}

bool Cache::reserve_tentative_rows(Context& ctx, int64_t rows) {
  if (can_rewind() || rows <= trail_.entries) return false;
  ctx.synchronize();
  trail_ = {};  // so that the two never take memory together
  trail_ = make_states(ctx, rows);
  return true;
}

void Cache::keep_tentative_rows(Context& ctx, int64_t sequence, int64_t rows) {
  const std::vector<Tensor> kept = trail_.entry(rows - 1), state = running_state(sequence);
  for (size_t part = 0; part < state.size(); ++part) ctx.copy(kept.at(part), state[part]);
}

KvCache Cache::past(int64_t layer) const {
  return config_.is_delta_layer(layer) ? KvCache{} : attention_.layer(layer - delta_layers_before(layer));
}

DeltaNetState Cache::state(int64_t layer, bool is_tentative) const {
  if (!config_.is_delta_layer(layer)) return {};
  const int64_t index = delta_layers_before(layer);
  const auto own = [&](const Tensor& all, int64_t entries) {
    return all.slice_rows(index, index + 1).reshape({entries, all.cols() / entries});
  };
  return {own(states_.matrices, sequences_), own(states_.history, sequences_),
          is_tentative ? own(trail_.matrices, trail_.entries) : Tensor(),
          is_tentative ? own(trail_.history, trail_.entries) : Tensor()};
}

int64_t Cache::delta_layers_before(int64_t layer) const {
  return std::ranges::lower_bound(config_.delta_layers, layer) - config_.delta_layers.begin();
}

}  // namespace halfbyte::models::qwen
