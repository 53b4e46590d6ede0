#include "models/qwen/model.h"

#include "models/qwen/cache.h"
#include "models/qwen/weights.h"
#include "nn/fusion.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace halfbyte::models::qwen {
namespace {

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
    return std::make_unique<Cache>(config_, sequences);
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    const Tensor rotation = ops::rope_table(ctx, rows.places.positions, frequencies_, config_.rope.amplitude);
    Tensor h = probe(ctx, "embedded", ops::embed(ctx, rows.ids, weights_.embedding));
    const auto& layers = dynamic_cast<const Cache&>(cache);
    for (int64_t index = 0; index < config_.layers(); ++index) {
      // No later layer reads the last one's other rows, so their place in the cache is all that they have to give.
      const int64_t wanted = index + 1 == config_.layers() ? rows.wanted : h.rows();
      const LayerInputs inputs{rotation, rows.places, wanted, layers.past(index), layers.state(index)};
      h = weights_.layers[index].forward(ctx, h, inputs, probe.scope("layers", index));
    }
    return h;
  }

  void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const override {
    weights_.head(ctx, nn::stage(ctx, probe, "norm", RowSource::norm(hidden, weights_.norm, config_.eps)), out);
    if (const Tensor kept = probe(ctx, "logits", out); kept.data() != out.data()) ctx.copy(kept, out);
  }

 private:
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

bool is_qwen3_5(const io::Checkpoint& checkpoint) {
  return has_type(checkpoint, "qwen3_5") || has_type(checkpoint, "qwen3_5_text");
}

std::unique_ptr<LanguageModel> load(Context& ctx, const io::Checkpoint& checkpoint, const Progress& progress) {
  const Config config = Config::read(checkpoint.config());
  return std::make_unique<Model>(ctx, config, Weights::load(ctx, checkpoint, config, progress));
}

std::unique_ptr<LanguageModel> load_adapted(Context& ctx, const io::Checkpoint& checkpoint, Adapters adapters,
                                            const Progress& progress) {
  const Config config = Config::read(checkpoint.config());
  Weights weights = Weights::load(ctx, checkpoint, config, progress, &adapters);
  adapters.require_all_taken(checkpoint.path());
  return std::make_unique<Model>(ctx, config, std::move(weights));
}

std::unique_ptr<LanguageModel> load_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index) {
  Config config = Config::read(checkpoint.config());
  Weights weights = Weights::load_layer(ctx, checkpoint, config, index);
  config.delta_layers.assign(config.is_delta_layer(index) ? 1 : 0, 0);
  config.windows = {config.windows.at(static_cast<size_t>(index))};
  return std::make_unique<Model>(ctx, config, std::move(weights));
}

}  // namespace halfbyte::models::qwen
