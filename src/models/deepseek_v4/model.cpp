#include "models/deepseek_v4/model.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "models/deepseek_v4/attention.h"
#include "models/deepseek_v4/expert_memory.h"
#include "models/deepseek_v4/moe.h"
#include "nn/fusion.h"
#include "ops/elementwise.h"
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

class Cache final : public nn::Cache {
 public:
  std::vector<std::unique_ptr<AttentionCache>> layers;

  int64_t capacity() const override { return layers.front()->capacity(); }
  void grow(Context& ctx, int64_t capacity) override {
    for (const auto& layer : layers) layer->grow(ctx, capacity);
  }
  int64_t bytes() const override {
    int64_t total = 0;
    for (const auto& layer : layers) total += layer->bytes();
    return total;
  }
  bool can_rewind() const override { return false; }
  std::vector<Tensor> running_state(int64_t sequence) const override {
    std::vector<Tensor> all;
    for (const auto& layer : layers) {
      const std::vector<Tensor> state = layer->running_state(sequence);
      if (state.empty()) return {};
      all.insert(all.end(), state.begin(), state.end());
    }
    return all;
  }
};

Reader under_layer(const Reader& reader, int64_t index) { return reader.under(cat("layers.", index, ".")); }

Tensor last_rows(const Tensor& tensor, int64_t count) {
  return tensor.slice_rows(tensor.rows() - count, tensor.rows());
}

class Model final : public LanguageModel {
 public:
  Model(Context& ctx, const io::Checkpoint& checkpoint)
      : config_(Config::read(checkpoint.config())), reader_(ctx, checkpoint, loaded_) {}

  void load_all(const Progress& progress) {
    const int64_t layers = std::ssize(config_.layers);
    std::vector<std::string> routed;
    for (int64_t index = 0; index < layers; ++index) std::ranges::move(routed_of(index), std::back_inserter(routed));
    experts_ = plan_expert_cache(reader_.context(), reader_.checkpoint(), routed);
    for (int64_t index = 0; index < layers; ++index) {
      add_layer(index);
      if (progress) progress(index + 1, layers + 1);
    }
    add_ends({.embedding = true, .head = true});
    const std::set<std::string_view> experts(routed.begin(), routed.end());
    reader_.checkpoint().require_all_used(
        [&](std::string_view name) { return is_draft(name) || experts.contains(name.substr(0, name.rfind('.'))); });
    if (progress) progress(layers + 1, layers + 1);
  }

  void load_one(int64_t index, Ends ends) {
    require(index < std::ssize(config_.layers), reader_.checkpoint().path(), " has no layer ", index, ": its last is ",
            config_.layers.size() - 1);
    experts_ = small_expert_cache(reader_.context(), reader_.checkpoint(), routed_of(index));
    add_layer(index);
    add_ends(ends);
  }

  int64_t vocabulary() const override { return config_.vocabulary; }
  int64_t max_positions() const override { return config_.max_positions; }
  int64_t weight_bytes() const override { return loaded_.bytes + (experts_ ? experts_->bytes() : 0); }
  std::vector<Recipe> recipes() const override { return loaded_.recipes; }
  bool can_record_steps() const override { return !experts_; }

  std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const override {
    auto cache = std::make_unique<Cache>();
    for (const Layer& layer : layers_)
      cache->layers.push_back(std::make_unique<AttentionCache>(config_, config_.layers[layer.index], sequences));
    return cache;
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    Tensor ids = probe(ctx, "input_ids", rows.ids);
    Tensor streams = name_streams(ctx, probe, "streams", embed(ctx, ids, probe));
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      const nn::Probe inner = probe.scope("layers", layer.index);
      AttentionCache& past = *dynamic_cast<Cache&>(cache).layers[i];
      streams = add_block(ctx, inner, "attn_in", layer.attention_site, streams,
                          [&](const Tensor& x) { return layer.attention.forward(ctx, x, rows.places, past, inner); });
      if (i + 1 == layers_.size()) {
        // No later layer reads the other rows, so what they left in the cache was all that they had to give.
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
    head_.linear(ctx, nn::stage(ctx, probe, "head_in", RowSource::norm(x, head_.site.norm, config_.eps)), out);
    if (const Tensor kept = probe(ctx, "logits", out); kept.data() != out.data()) ctx.copy(kept, out);
  }

 private:
  /// Every stream starts as the token's embedding.
  Tensor embed(Context& ctx, const Tensor& ids, const nn::Probe& probe) const {
    const int64_t width = config_.hidden;
    Tensor x = embedding_.codes ? ops::embed(ctx, ids, embedding_)
                                : ctx.upload(Tensor::zeros({ids.size(), width}, ctx.dtype()));
    x = probe(ctx, "embedded", x);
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

  std::vector<std::string> routed_of(int64_t index) const {
    return routed_layers(under_layer(reader_, index).under("ffn."), config_);
  }

  Site read_site(const Reader& reader, std::string_view connection, std::string_view norm, bool mixes) const {
    const StreamRule rule{static_cast<int>(config_.streams), static_cast<int>(config_.sinkhorn_rounds), config_.eps,
                          config_.stream_eps};
    const int64_t outputs = rule.streams + (mixes ? rule.mixing_size() : 0);
    const Reader inner = reader.under(connection);
    return {{rule, QuantMatrix::dense(inner.floats("fn", {outputs, config_.streams * config_.hidden})),
             inner.floats("base", {outputs}), inner.floats("scale", {mixes ? 3 : 1})},
            reader.floats(cat(norm, ".weight"), {config_.hidden})};
  }

  void add_layer(int64_t index) {
    const Reader reader = under_layer(reader_, index);
    const LayerConfig& layer = config_.layers[index];
    layers_.push_back({index, read_site(reader, "hc_attn_", "attn_norm", true),
                       Attention(reader.under("attn."), config_, layer), read_site(reader, "hc_ffn_", "ffn_norm", true),
                       load_moe(reader.under("ffn."), config_, layer, experts_)});
  }

  void add_ends(Ends ends) {
    const auto table = [&](const char* name) { return reader_.weights(name, config_.vocabulary, config_.hidden); };
    if (ends.embedding) {
      const LinearWeights embedding = table("embed");
      require(!embedding.pre_quant_scale && !embedding.rotation, reader_.checkpoint().path(),
              ": the embedding has a pre_quant_scale or a rotation, which only a linear layer can take");
      embedding_ = reader_.place(embedding.matrix);
    }
    if (!ends.head) return;
    head_ = {read_site(reader_, "hc_head_", "norm", false),
             reader_.place({table(config_.tied && !reader_.has("head") ? "embed" : "head")})};
  }

  Config config_;
  Loaded loaded_;
  Reader reader_;  ///< for loading only
  std::shared_ptr<nn::ExpertCache> experts_;
  QuantMatrix embedding_;
  std::vector<Layer> layers_;
  Head head_{};
};

}  // namespace

bool is_deepseek_v4(const io::Checkpoint& checkpoint) {
  return checkpoint.config()["model_type"].string_or("") == "deepseek_v4";
}

std::unique_ptr<LanguageModel> load(Context& ctx, const io::Checkpoint& checkpoint, const Progress& progress) {
  auto model = std::make_unique<Model>(ctx, checkpoint);
  model->load_all(progress);
  return model;
}

Holdings holdings_of(Context& ctx, const io::Checkpoint& checkpoint) {
  const Config config = Config::read(checkpoint.config());
  Loaded nothing;
  const Reader reader(ctx, checkpoint, nothing);
  const auto has = [&](const char* name) { return reader.has(name); };
  const auto last = {"hc_head_fn", "hc_head_base", "hc_head_scale", "norm.weight"};
  Holdings held{{has("embed"), (has("head") || (config.tied && has("embed"))) && std::ranges::all_of(last, has)}, {}};
  for (int64_t index = 0; index < std::ssize(config.layers); ++index) {
    if (under_layer(reader, index).has("attn.wq_a")) held.layers.push_back(index);
  }
  return held;
}

std::unique_ptr<LanguageModel> load_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index, Ends ends) {
  auto model = std::make_unique<Model>(ctx, checkpoint);
  model->load_one(index, ends);
  return model;
}

}  // namespace halfbyte::models::deepseek_v4
