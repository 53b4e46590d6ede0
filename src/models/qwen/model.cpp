#include <algorithm>

#include "core/error.h"
#include "models/qwen/family.h"
#include "models/qwen/layer.h"
#include "models/qwen/moe.h"
#include "nn/fusion.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

/// Keys and values for the attention layers, and a state of fixed size for each delta net.
class Cache final : public nn::Cache {
 public:
  /// `config` must outlive it.
  Cache(const Config& config, int64_t sequences)
      : config_(config),
        sequences_(sequences),
        attention_({config.layers() - std::ssize(config.delta_layers), sequences, config.key_heads, config.head_dim}) {}

  int64_t capacity() const override { return capacity_; }
  bool can_rewind() const override { return config_.delta_layers.empty(); }

  void grow(Context& ctx, int64_t capacity) override {
    const DeltaNetSizes& sizes = config_.delta;
    while (states_.size() < config_.delta_layers.size()) {
      states_.push_back(
          {Tensor::empty({sequences_, sizes.value_heads, sizes.key_dim, sizes.value_dim}, DType::f32, ctx.device()),
           Tensor::empty({sequences_, sizes.taps, sizes.channels()}, ctx.dtype(), ctx.device())});
    }
    if (std::ssize(states_) < config_.layers()) attention_.grow(ctx, capacity);
    capacity_ = capacity;
  }

  int64_t bytes() const override {
    int64_t total = attention_.bytes();
    for (const DeltaNetState& state : states_) total += state.matrices.bytes() + state.history.bytes();
    return total;
  }

  std::vector<Tensor> running_state(int64_t sequence) const override {
    std::vector<Tensor> views;
    for (const DeltaNetState& state : states_) {
      for (const Tensor& all : {state.matrices, state.history}) views.push_back(all.slice_rows(sequence, sequence + 1));
    }
    return views;
  }

  /// This and `state` are empty for a layer of the other kind.
  KvCache past(int64_t layer) const {
    return config_.is_delta_layer(layer) ? KvCache{} : attention_.layer(layer - delta_layers_before(layer));
  }

  DeltaNetState state(int64_t layer) const {
    return config_.is_delta_layer(layer) ? states_.at(static_cast<size_t>(delta_layers_before(layer)))
                                         : DeltaNetState{};
  }

 private:
  int64_t delta_layers_before(int64_t layer) const {
    return std::ranges::lower_bound(config_.delta_layers, layer) - config_.delta_layers.begin();
  }

  const Config& config_;
  int64_t sequences_;
  int64_t capacity_ = 0;
  nn::AttentionCache attention_;
  std::vector<DeltaNetState> states_;
};

class Model final : public LanguageModel {
 public:
  Model(const nn::Loader& loader, const Config& config, const ModelPart& part)
      : LanguageModel({config.vocabulary, config.hidden, config.rope.max_positions}),
        config_(config.with_layers(part.layers)),
        numbers_(part.layers),
        frequencies_(Tensor::from(config.rope.frequencies).to(loader.context().device())),
        experts_(make_expert_cache(loader, config, part)) {
    if (experts_) loader.count({experts_->bytes()});
    for (const int64_t number : numbers_)
      layers_.emplace_back(loader.under(cat("layers.", number, ".")), config, number, experts_);
    if (part.has_embedding) embedding_ = loader.embedding();
    if (!part.has_head) return;
    norm_ = loader.floats("norm.weight");
    head_ = loader.head();
  }

  bool can_record_steps() const override { return !experts_; }

  std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const override {
    return std::make_unique<Cache>(config_, sequences);
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    const Tensor rotation = ops::rope_table(ctx, rows.places.positions, frequencies_, config_.rope.amplitude);
    Tensor h = rows.hidden ? rows.hidden : embed(ctx, embedding_, rows.ids, probe);
    const auto& caches = dynamic_cast<const Cache&>(cache);
    for (int64_t index = 0; index < config_.layers(); ++index) {
      // In the last layer, the tokens that are not wanted only fill the cache.
      const int64_t wanted = index + 1 == config_.layers() ? rows.wanted : h.rows();
      const LayerInputs inputs{rotation, rows.places, wanted, caches.past(index), caches.state(index)};
      h = layers_[index].forward(ctx, h, inputs, probe.scope("layers", numbers_[index]));
    }
    return h;
  }

  void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const override {
    apply_head(ctx, head_, nn::stage(ctx, probe, "norm", RowSource::norm(hidden, norm_, config_.eps)), out, probe);
  }

 private:
  Config config_;                 ///< of the layers that were loaded
  std::vector<int64_t> numbers_;  ///< theirs in the whole model
  Tensor frequencies_;
  std::shared_ptr<nn::ExpertCache> experts_;  ///< null unless they stream
  QuantMatrix embedding_;
  std::vector<Layer> layers_;
  Tensor norm_;
  nn::Linear head_;
};

}  // namespace

std::unique_ptr<LanguageModel> load(const nn::Loader& loader, const ModelPart& part) {
  return std::make_unique<Model>(loader, Config::read(loader.checkpoint().config()), part);
}

}  // namespace halfbyte::models::qwen
