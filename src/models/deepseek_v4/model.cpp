#include <algorithm>

#include "core/error.h"
#include "models/deepseek_v4/attention.h"
#include "models/deepseek_v4/family.h"
#include "nn/fusion.h"
#include "ops/hyper_connections.h"
#include "ops/prepare.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

/// Where a block meets the residual streams.
struct Site {
  HyperConnection connection;
  Tensor norm;
};

struct Layer {
  int64_t index;
  Site attention_site;
  Attention attention;
  Site moe_site;
  nn::Moe moe;
};

struct Head {
  Site site;
  nn::Linear linear;
};

/// Every sequence has the room of the longest.
class Cache final : public nn::Cache {
 public:
  std::vector<AttentionCache> layers;

  int64_t bytes() const override {
    int64_t total = 0;
    for (const AttentionCache& layer : layers) total += layer.bytes();
    return total;
  }

  int64_t bytes_for(const Context& ctx, std::span<const nn::Extent> extents) const override {
    return bytes_at(ctx, most_room(extents));
  }

  void arrange(Context& ctx, std::span<const nn::Extent> extents, int64_t most_bytes) override {
    const int64_t needed = most_room(extents);
    // The layers differ only after a failure.
    const int64_t held = std::ranges::min_element(layers, {}, &AttentionCache::capacity)->capacity();
    if (needed <= held && !nn::is_oversized(held, needed)) return;
    const int64_t capacity = extents.size() > 1 && bytes_at(ctx, 2 * needed) <= most_bytes ? 2 * needed : needed;
    for (AttentionCache& layer : layers) layer.resize(ctx, capacity);
  }

  void copy_prefix(Context& ctx, int64_t source, int64_t target, int64_t length) override {
    for (const AttentionCache& layer : layers) layer.copy_prefix(ctx, source, target, length);
  }

  bool can_rewind() const override { return false; }

  std::vector<Tensor> running_state(int64_t sequence) const override {
    std::vector<Tensor> all;
    for (const AttentionCache& layer : layers) {
      const std::vector<Tensor> state = layer.running_state(sequence);
      all.insert(all.end(), state.begin(), state.end());
    }
    return all;
  }

 private:
  static int64_t most_room(std::span<const nn::Extent> extents) {
    return std::ranges::max(extents, {}, &nn::Extent::room).room;
  }

  int64_t bytes_at(const Context& ctx, int64_t capacity) const {
    int64_t total = 0;
    for (const AttentionCache& layer : layers) total += layer.bytes_for(ctx, capacity);
    return total;
  }
};

Tensor last_rows(const Tensor& tensor, int64_t count) {
  return tensor.slice_rows(tensor.rows() - count, tensor.rows());
}

class Model final : public LanguageModel {
 public:
  Model(const nn::Loader& loader, const Config& config, const ModelPart& part)
      : LanguageModel({config.vocabulary, config.hidden, config.max_positions}),
        config_(config),
        experts_(make_expert_cache(loader, config, part)) {
    if (experts_) loader.count({experts_->bytes()});
    for (const int64_t index : part.layers) {
      const nn::Loader inner = loader.under(cat("layers.", index, "."));
      const LayerConfig& layer = config.layers[index];
      layers_.push_back({index, load_site(inner, "hc_attn_", "attn_norm"),
                         Attention(inner.under("attn."), config, layer), load_site(inner, "hc_ffn_", "ffn_norm"),
                         load_moe(inner.under("ffn."), config, layer, experts_)});
    }
    if (part.has_embedding) embedding_ = loader.embedding();
    if (part.has_head) head_ = {load_site(loader, "hc_head_", "norm"), loader.head()};
  }

  bool can_record_steps() const override { return !experts_; }

  std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const override {
    auto cache = std::make_unique<Cache>();
    for (const Layer& layer : layers_) cache->layers.emplace_back(config_, config_.layers[layer.index], sequences);
    return cache;
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    Tensor ids = probe(ctx, "input_ids", rows.ids);
    Tensor streams = name_streams(ctx, probe, "streams",
                                  rows.hidden ? rows.hidden : start_streams(ctx, embed(ctx, embedding_, ids, probe)));
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      const nn::Probe inner = probe.scope("layers", layer.index);
      AttentionCache& past = dynamic_cast<Cache&>(cache).layers[i];
      streams = add_block(ctx, inner, "attn_in", layer.attention_site, streams,
                          [&](const Tensor& x) { return layer.attention.forward(ctx, x, rows.places, past, inner); });
      if (i + 1 == layers_.size()) {
        // In the last layer, the tokens that are not wanted only fill the cache.
        if (rows.wanted == 0) return {};
        streams = last_rows(streams, rows.wanted);
        ids = last_rows(ids, rows.wanted);
      }
      streams = add_block(ctx, inner, "moe_in", layer.moe_site, streams,
                          [&](const Tensor& x) { return layer.moe.forward(ctx, x, ids, inner); });
      streams = name_streams(ctx, inner, "out", streams);
    }
    return streams;
  }

  void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const override {
    HB_ASSERT(static_cast<bool>(head_.site.norm));
    const Tensor x = ops::collapse_streams(ctx, hidden, head_.site.connection).x;
    apply_head(ctx, head_.linear, nn::stage(ctx, probe, "head_in", RowSource::norm(x, head_.site.norm, config_.eps)),
               out, probe);
  }

 private:
  /// Every stream starts as the token's embedding.
  Tensor start_streams(Context& ctx, const Tensor& x) const {
    const int64_t width = config_.hidden;
    Tensor streams = ctx.empty({x.rows(), config_.streams * width}, x.dtype());
    for (int64_t i = 0; i < config_.streams; ++i) ctx.copy(x, streams.slice_cols(i * width, (i + 1) * width));
    return streams;
  }

  Tensor name_streams(Context& ctx, const nn::Probe& probe, std::string_view name, const Tensor& streams) const {
    return probe(ctx, name, streams.reshape({streams.rows(), config_.streams, config_.hidden}))
        .reshape(streams.shape());
  }

  template <class Block>
  Tensor add_block(Context& ctx, const nn::Probe& probe, std::string_view input_name, const Site& site,
                   const Tensor& streams, const Block& block) const {
    const auto [collapsed, mixing] = ops::collapse_streams(ctx, streams, site.connection);
    const Tensor x = probe(ctx, input_name, ops::materialize(ctx, RowSource::norm(collapsed, site.norm, config_.eps)));
    return ops::spread_over_streams(ctx, streams, block(x), mixing);
  }

  Site load_site(const nn::Loader& loader, std::string_view connection, std::string_view norm) const {
    const StreamRule rule{static_cast<int>(config_.streams), static_cast<int>(config_.sinkhorn_rounds), config_.eps,
                          config_.stream_eps};
    const nn::Loader inner = loader.under(connection);
    return {{rule, QuantMatrix::dense(inner.floats("fn")), inner.floats("base"), inner.floats("scale")},
            loader.floats(cat(norm, ".weight"))};
  }

  Config config_;
  std::shared_ptr<nn::ExpertCache> experts_;
  QuantMatrix embedding_;
  std::vector<Layer> layers_;
  Head head_{};
};

}  // namespace

std::unique_ptr<LanguageModel> load(const nn::Loader& loader, const ModelPart& part) {
  return std::make_unique<Model>(loader, Config::read(loader.checkpoint().config()), part);
}

}  // namespace halfbyte::models::deepseek_v4
