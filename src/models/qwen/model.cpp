#include "models/qwen/model.h"

#include "models/qwen/weights.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace halfbyte::models::qwen {
namespace {

Tensor last_rows(const Tensor& tensor, int64_t count) {
  return tensor.slice_rows(tensor.rows() - count, tensor.rows());
}

class Model final : public LanguageModel {
 public:
  Model(Context& ctx, Config config, Weights weights)
      : config_(std::move(config)),
        weights_(std::move(weights)),
        frequencies_(Tensor::from(config_.rope.frequencies).to(ctx.device())) {}

  int64_t vocabulary() const override { return config_.vocabulary; }
  int64_t max_positions() const override { return config_.rope.max_positions; }
  int64_t weight_bytes() const override { return weights_.bytes; }
  std::vector<Recipe> recipes() const override { return weights_.recipes; }

  std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const override {
    return std::make_unique<nn::AttentionCache>(
        nn::AttentionCache::Sizes{config_.layers(), sequences, config_.key_heads, config_.head_dim});
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    const Tensor rotation = ops::rope_table(ctx, rows.places.positions, frequencies_, config_.rope.amplitude);
    Tensor h = probe(ctx, "embedded", ops::embed(ctx, rows.ids, weights_.embedding));
    RowPlaces places = rows.places;
    for (int64_t index = 0; index < config_.layers(); ++index) {
      const nn::Probe inner = probe.scope("layers", index);
      const LayerWeights& layer = weights_.layers[index];
      const KvCache& past = dynamic_cast<nn::AttentionCache&>(cache).layer(index);

      Heads heads = project_heads(ctx, layer.attention, h, rotation, inner);
      ops::append_to_cache(ctx, heads, places, past);
      if (index + 1 == config_.layers()) {
        // No later layer reads the other rows, so their keys and values were all that they had left to give.
        if (rows.wanted == 0) return {};
        for (Tensor* tensor : {&h, &heads.q, &places.sequences, &places.positions})
          *tensor = last_rows(*tensor, rows.wanted);
      }
      const Tensor mixed =
          inner(ctx, "attention", ops::cached_attention(ctx, heads.q, places, past, config_.windows[index]));
      h = nn::add_layer(ctx, inner, "attention_out", {h}, layer.attention.out, RowSource::plain(mixed));
      h = inner(ctx, "out", add_mlp(ctx, layer.mlp, h, inner));
    }
    return h;
  }

  void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const override {
    weights_.head(ctx, nn::stage(ctx, probe, "norm", RowSource::norm(hidden, weights_.norm, config_.eps)), out);
    if (const Tensor kept = probe(ctx, "logits", out); kept.data() != out.data()) ctx.copy(kept, out);
  }

 private:
  Heads project_heads(Context& ctx, const AttentionWeights& weights, const Tensor& h, const Tensor& rotation,
                      const nn::Probe& probe) const {
    const RowSource x = nn::stage(ctx, probe, "norm1", RowSource::norm(h, weights.norm, config_.eps));
    const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", weights.qkv, x);
    const int64_t queries = config_.query_heads * config_.head_dim;
    const int64_t keys = config_.key_heads * config_.head_dim;
    const Heads heads{qkv.slice_cols(0, queries), qkv.slice_cols(queries, queries + keys),
                      qkv.slice_cols(queries + keys, queries + 2 * keys), config_.head_dim};
    ops::transform_heads(ctx, heads, {weights.q_norm, weights.k_norm, config_.eps, rotation});
    return {probe(ctx, "q", heads.q), probe(ctx, "k", heads.k), heads.v, heads.head_dim};
  }

  Tensor add_mlp(Context& ctx, const MlpWeights& weights, const Tensor& h, const nn::Probe& probe) const {
    const RowSource x = nn::stage(ctx, probe, "norm2", RowSource::norm(h, weights.norm, config_.eps));
    return nn::add_layer(ctx, probe, "fc2", {h}, weights.down, nn::swiglu(ctx, probe, weights.gate_up, x));
  }

  Config config_;
  Weights weights_;
  Tensor frequencies_;
};

bool has_type(const io::Checkpoint& checkpoint, std::string_view type) {
  return checkpoint.config()["model_type"].string_or("") == type;
}

}  // namespace

bool is_llama(const io::Checkpoint& checkpoint) { return has_type(checkpoint, "llama"); }

bool is_qwen3(const io::Checkpoint& checkpoint) { return has_type(checkpoint, "qwen3"); }

std::unique_ptr<LanguageModel> load(Context& ctx, const io::Checkpoint& checkpoint, const LoadProgress& progress) {
  const Config config = Config::read(checkpoint.config());
  return std::make_unique<Model>(ctx, config, Weights::load(ctx, checkpoint, config, progress));
}

std::unique_ptr<LanguageModel> load_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index) {
  Config config = Config::read(checkpoint.config());
  config.windows = {config.windows.at(static_cast<size_t>(index))};
  return std::make_unique<Model>(ctx, config, Weights::load_layer(ctx, checkpoint, config, index));
}

}  // namespace halfbyte::models::qwen
