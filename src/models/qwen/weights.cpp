#include "models/qwen/weights.h"

#include <cstring>

#include "core/error.h"
#include "models/qwen/reader.h"

namespace halfbyte::models::qwen {
namespace {

constexpr std::string_view kHead = "lm_head";

bool is_same_dense_matrix(const LinearWeights& a, const LinearWeights& b) {
  const Tensor& first = a.matrix.codes;
  const Tensor& second = b.matrix.codes;
  return a.matrix.format == Format::dense && can_join(a.matrix, b.matrix) &&
         std::memcmp(first.data(), second.data(), static_cast<size_t>(first.bytes())) == 0;
}

class Loader {
 public:
  Loader(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, Adapters* adapters = nullptr)
      : ctx_(ctx),
        checkpoint_(checkpoint),
        config_(config),
        adapters_(adapters),
        reader_(ctx, checkpoint, config, "", adapters),
        root_(key_root(checkpoint)) {}

  Weights load(const Progress& progress) {
    for (int64_t index = 0; index < config_.layers(); ++index) {
      add_layer(index);
      if (progress) progress(index + 1, config_.layers() + 1);
    }
    weights_.norm = reader_.gain(root_ + "norm", config_.hidden).to(ctx_.device());
    weights_.bytes += weights_.norm.bytes();
    load_embedding_and_head();
    checkpoint_.require_all_used(is_needless);
    if (progress) progress(config_.layers() + 1, config_.layers() + 1);
    return std::move(weights_);
  }

  Weights load_layer(int64_t index) {
    add_layer(index);
    weights_.embedding = QuantMatrix::dense(Tensor::zeros({1, config_.hidden}, DType::bf16)).to(ctx_.device());
    return std::move(weights_);
  }

 private:
  void add_layer(int64_t index) {
    const Reader reader(ctx_, checkpoint_, config_, cat(root_, "layers.", index, "."), adapters_);
    place(weights_.layers.emplace_back(reader, config_, index));
  }

  void set_head(const LinearWeights& head) {
    weights_.head =
        reader_.adapted(nn::Linear(ctx_, {head}), reader_.updates(kHead, config_.vocabulary, config_.hidden));
    place(weights_.head);
  }

  template <class Module>
  void place(Module& module) {
    module.move_to(ctx_.device());
    weights_.bytes += module.bytes();
    for (const Recipe recipe : module.recipes()) weights_.recipes.push_back(recipe);
  }

  // A tied model stores the matrix under either name or under both. If the two differ, as when only the head is
  // quantised, each is used for its own job, as in transformers.
  void load_embedding_and_head() {
    const auto table = [&](std::string_view name) { return reader_.weights(name, config_.vocabulary, config_.hidden); };
    const std::string embedding_name = root_ + "embed_tokens";
    const std::string head_layer = head_name(checkpoint_);
    const bool only_head = config_.tied && checkpoint_.has_layer(head_layer) && !checkpoint_.has_layer(embedding_name);
    LinearWeights embedding = table(only_head ? head_layer : embedding_name);
    require(!embedding.pre_quant_scale && !embedding.rotation, checkpoint_.path(), ": the embedding has a ",
            embedding.rotation ? "rotation" : "pre_quant_scale", ", which only a linear layer can take");

    bool is_shared = config_.tied;
    if (!config_.tied || (!only_head && checkpoint_.has_layer(head_layer))) {
      const LinearWeights head = table(head_layer);
      is_shared = config_.tied && is_same_dense_matrix(head, embedding);
      if (!is_shared) set_head(head);
    }
    embedding.matrix = weights_.embedding = embedding.matrix.to(ctx_.device());
    if (is_shared) {
      set_head(embedding);
    } else {
      weights_.bytes += weights_.embedding.bytes();
    }
  }

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  const Config& config_;
  Adapters* adapters_;
  Reader reader_;
  std::string root_;
  Weights weights_;
};

}  // namespace

Weights Weights::load(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, const Progress& progress,
                      Adapters* adapters) {
  return Loader(ctx, checkpoint, config, adapters).load(progress);
}

Weights Weights::load_layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, int64_t index) {
  return Loader(ctx, checkpoint, config).load_layer(index);
}

}  // namespace halfbyte::models::qwen
