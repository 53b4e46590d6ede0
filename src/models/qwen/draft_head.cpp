#include "models/qwen/draft_head.h"

#include <algorithm>

#include "core/error.h"
#include "formats/linear_weights.h"
#include "models/naming.h"
#include "models/qwen/cache.h"
#include "models/qwen/family.h"
#include "models/qwen/layer.h"
#include "models/qwen/moe.h"
#include "nn/stored_fp4.h"
#include "ops/attention.h"
#include "ops/prepare.h"

namespace halfbyte::models::qwen {
namespace {

using enum nn::TensorRole;

constexpr std::string_view kRoot = "mtp.";
constexpr std::string_view kHiddenNorm = "pre_fc_norm_hidden.weight";
constexpr std::string_view kEmbeddingNorm = "pre_fc_norm_embedding.weight";

/// A model of the head's one layer.
Config config_of_head(Config config) {
  config.windows = {0};
  config.delta_layers.clear();
  config.experts.in_layer = {config.experts.count > 0};
  return config;
}

nn::TensorTable head_tensors(const Config& config, const std::string& root, bool is_stacked) {
  nn::TensorTable table = tensors_of(config, root, [=](const std::string& /*prefix*/) { return is_stacked; });
  std::erase_if(table, [](const nn::TensorSpec& spec) { return spec.role == embedding || spec.role == head; });
  nn::TensorSpec norm = table.back();
  for (const std::string_view name : {kEmbeddingNorm, kHiddenNorm}) {
    norm.name = name;
    norm.stored = root + norm.name;
    table.push_back(norm);
  }
  table.push_back({.name = "fc", .shape = {config.hidden, 2 * config.hidden}, .stored = root + "fc"});
  return table;
}

nn::Linear place_layer(const nn::Loader& loader, const LinearWeights& layer) {
  return loader.place(nn::Linear(loader.context(), {loader.quantize_if_asked(layer)}));
}

/// A copy of the model's head, if quantising would shrink that. Reading it is most of a draft's cost.
std::optional<nn::Linear> load_small_head(const nn::Loader& loader) {
  const io::Checkpoint& checkpoint = loader.checkpoint();
  const std::string own = head_name(checkpoint);
  const std::string name = checkpoint.has_layer(own) ? own : text_root(checkpoint) + "embed_tokens";
  if (!loader.quantizes() || checkpoint.info(name).format != Format::dense) return {};
  const LinearWeights stored = checkpoint.linear(name, loader.context().threads(), {.borrowed = true});
  if (!nn::has_whole_tiles(stored.matrix.rows, stored.matrix.cols)) return {};
  nn::Linear head = place_layer(loader, stored);
  checkpoint.require_unchanged(name);
  return head;
}

class Head final : public DraftHead {
 public:
  Head(const nn::Loader& loader, const Config& config, const Trunk& trunk)
      : trunk_(trunk),
        eps_(config.eps),
        embedding_norm_(loader.floats(kEmbeddingNorm)),
        hidden_norm_(loader.floats(kHiddenNorm)),
        layer_(loader.under("layers.0."), config, 0),
        norm_(loader.floats("norm.weight")),
        head_(load_small_head(loader).value_or(trunk.head)) {
    const LinearWeights fc = loader.read_layer("fc");
    from_embedding_ = place_layer(loader, split_inputs(fc, {0, 2}, loader.context().threads()));
    from_hidden_ = place_layer(loader, split_inputs(fc, {1, 2}, loader.context().threads()));
  }

  std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const override {
    return std::make_unique<Cache>(trunk_.config, sequences, /*has_draft_layer=*/true);
  }

  Tensor input_for(Context& ctx, const Tensor& output) const override {
    return ops::materialize(ctx, RowSource::norm(output, trunk_.norm, eps_));
  }

  Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const override {
    const Tensor rotation =
        ops::rope_table(ctx, rows.places.positions, trunk_.frequencies, trunk_.config.rope.amplitude);
    const Tensor embedded = ops::embed(ctx, rows.ids, trunk_.embedding);
    const Tensor half = from_embedding_(ctx, RowSource::norm(embedded, embedding_norm_, eps_));
    const Tensor x =
        probe(ctx, "mtp.fc", from_hidden_.add_to(ctx, {half}, RowSource::norm(rows.hidden, hidden_norm_, eps_)));
    const KvCache past = dynamic_cast<const Cache&>(cache).past(trunk_.config.layers());
    const Tensor h = layer_.forward(ctx, x, {rotation, rows.places, rows.wanted, past}, probe.scope("mtp.layers", 0));
    return h ? ops::materialize(ctx, RowSource::norm(h, norm_, eps_)) : h;
  }

  void logits(Context& ctx, const Tensor& y, const Tensor& out, const nn::Probe& probe) const override {
    probe(ctx, kDraftLogitsStage, head_(ctx, RowSource::plain(y), out));
  }

 private:
  Trunk trunk_;
  float eps_;
  Tensor embedding_norm_;
  Tensor hidden_norm_;
  nn::Linear from_embedding_;  ///< the two halves of `fc`
  nn::Linear from_hidden_;
  Layer layer_;
  Tensor norm_;
  nn::Linear head_;
};

}  // namespace

nn::TensorTable released_draft_tensors(const Config& config) {
  nn::TensorTable table = head_tensors(config_of_head(config), std::string(kRoot), /*is_stacked=*/true);
  for (nn::TensorSpec& spec : table) {
    if (spec.is_stack()) spec.init.deviation = nn::fan_in_deviation(spec.shape.back());
    if (spec.is_layer()) spec.role = spec.is_stack() ? parameter : dense;
    spec.name = spec.stored;
  }
  return table;
}

std::unique_ptr<DraftHead> load_draft_head(Context& ctx, const io::Checkpoint& checkpoint, const Trunk& trunk,
                                           bool quantizes) {
  const std::string marker = cat(kRoot, kHiddenNorm);
  const auto found =
      std::ranges::find_if(checkpoint.names(), [&](const std::string& name) { return name.ends_with(marker); });
  if (!trunk.config.gated_attention || found == checkpoint.names().end()) return nullptr;
  const std::string root = found->substr(0, found->size() - kHiddenNorm.size());
  Config config = config_of_head(trunk.config);
  if (has_mlx_norms(checkpoint)) config.gain_offset = 0;
  const nn::Loader loader(ctx, checkpoint, head_tensors(config, root, has_stacks(checkpoint, root + "layers.0.mlp.")),
                          {.quantizes = quantizes});
  return std::make_unique<Head>(loader, config, trunk);
}

}  // namespace halfbyte::models::qwen
