#include "core/error.h"
#include "models/qwen/cache.h"
#include "models/qwen/draft_head.h"
#include "models/qwen/family.h"
#include "models/qwen/layer.h"
#include "models/qwen/moe.h"
#include "nn/fusion.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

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
      const LayerInputs inputs{rotation, rows.places, wanted, caches.past(index),
                               caches.state(index, rows.is_tentative)};
      h = layers_[index].forward(ctx, h, inputs, probe.scope("layers", numbers_[index]));
    }
    return h;
  }

  void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const override {
    apply_head(ctx, head_, nn::stage(ctx, probe, "norm", RowSource::norm(hidden, norm_, config_.eps)), out, probe);
  }

  std::unique_ptr<DraftHead> load_draft_head(Context& ctx, const io::Checkpoint& checkpoint,
                                             bool quantizes) const override {
    return qwen::load_draft_head(ctx, checkpoint, {config_, frequencies_, embedding_, norm_, head_}, quantizes);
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
