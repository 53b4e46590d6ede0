#include "models/qwen/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <initializer_list>

#include "core/error.h"

namespace halfbyte::models::qwen {
namespace {

constexpr std::string_view kHead = "lm_head";

/// RoPE's frequencies follow from the config, and the other scales serve attention in 8 bits.
bool is_needless(std::string_view name) {
  constexpr std::array kEndings{".rotary_emb.inv_freq", ".k_scale", ".v_scale", ".q_scale", ".prob_scale", ".kv_scale"};
  return std::any_of(kEndings.begin(), kEndings.end(), [&](const char* ending) { return name.ends_with(ending); });
}

bool is_same_dense_matrix(const LinearWeights& a, const LinearWeights& b) {
  const Tensor& first = a.matrix.codes;
  const Tensor& second = b.matrix.codes;
  return a.matrix.format == Format::dense && can_join(a.matrix, b.matrix) &&
         std::memcmp(first.data(), second.data(), static_cast<size_t>(first.bytes())) == 0;
}

class Loader {
 public:
  Loader(Context& ctx, const io::Checkpoint& checkpoint, const Config& config)
      : ctx_(ctx),
        checkpoint_(checkpoint),
        config_(config),
        root_(checkpoint.has_layer("embed_tokens") ? "" : "model.") {}

  Weights load(const LoadProgress& progress) {
    for (int64_t index = 0; index < config_.layers(); ++index) {
      const std::string layer = cat(root_, "layers.", index, ".");
      weights_.layers.push_back({attention(layer), mlp(layer)});
      if (progress) progress(index + 1, config_.layers() + 1);
    }
    weights_.norm = gain(root_ + "norm", config_.hidden);
    load_embedding_and_head();
    checkpoint_.require_all_used(is_needless);
    if (progress) progress(config_.layers() + 1, config_.layers() + 1);
    return std::move(weights_);
  }

  Weights load_layer(int64_t index) {
    const std::string layer = cat(root_, "layers.", index, ".");
    weights_.layers.push_back({attention(layer), mlp(layer)});
    weights_.embedding = QuantMatrix::dense(Tensor::zeros({1, config_.hidden}, DType::bf16)).to(ctx_.device());
    return std::move(weights_);
  }

 private:
  struct Part {
    const char* name;
    int64_t rows;
  };

  AttentionWeights attention(const std::string& layer) {
    const std::string prefix = layer + "self_attn.";
    const int64_t queries = config_.query_heads * config_.head_dim;
    const int64_t keys = config_.key_heads * config_.head_dim;
    const bool bias = config_.attention_bias;
    return {gain(layer + "input_layernorm", config_.hidden),
            linear(prefix, {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}, config_.hidden, bias),
            config_.head_norms ? gain(prefix + "q_norm", config_.head_dim) : Tensor(),
            config_.head_norms ? gain(prefix + "k_norm", config_.head_dim) : Tensor(),
            linear(prefix, {{"o_proj", config_.hidden}}, queries, bias)};
  }

  MlpWeights mlp(const std::string& layer) {
    const std::string prefix = layer + "mlp.";
    const int64_t wide = config_.intermediate;
    return {gain(layer + "post_attention_layernorm", config_.hidden),
            linear(prefix, {{"gate_proj", wide}, {"up_proj", wide}}, config_.hidden, config_.mlp_bias),
            linear(prefix, {{"down_proj", config_.hidden}}, wide, config_.mlp_bias)};
  }

  // A tied model stores the matrix under either name or under both. If the two differ, as when only the head is
  // quantised, each is used for its own job, as in transformers.
  void load_embedding_and_head() {
    const auto table = [&](std::string_view name) { return read(name, config_.vocabulary, config_.hidden, false); };
    const std::string embedding_name = root_ + "embed_tokens";
    const bool only_head = config_.tied && checkpoint_.has_layer(kHead) && !checkpoint_.has_layer(embedding_name);
    LinearWeights embedding = table(only_head ? kHead : embedding_name);
    require(!embedding.pre_quant_scale, checkpoint_.path(), ": the embedding has a pre_quant_scale, which only a ",
            "linear layer can take");

    bool is_shared = config_.tied;
    if (!config_.tied || (!only_head && checkpoint_.has_layer(kHead))) {
      const LinearWeights head = table(kHead);
      is_shared = config_.tied && is_same_dense_matrix(head, embedding);
      if (!is_shared) weights_.head = place({head});
    }
    embedding.matrix = weights_.embedding = embedding.matrix.to(ctx_.device());
    if (is_shared) {
      weights_.head = place({embedding});
    } else {
      weights_.bytes += weights_.embedding.bytes();
    }
  }

  LinearWeights read(std::string_view name, int64_t rows, int64_t cols, bool bias) const {
    LinearWeights layer = checkpoint_.linear(name, ctx_.threads(), {rows, cols});
    require(static_cast<bool>(layer.bias) == bias, checkpoint_.path(), ": ", name, ".bias ",
            bias ? "is missing, but config.json asks for it" : "is present, but config.json gives this layer none");
    return layer;
  }

  nn::Linear linear(const std::string& prefix, std::initializer_list<Part> parts, int64_t cols, bool bias) {
    std::vector<LinearWeights> layers;
    for (const Part& part : parts) layers.push_back(read(prefix + part.name, part.rows, cols, bias));
    return place(layers);
  }

  nn::Linear place(const std::vector<LinearWeights>& parts) {
    nn::Linear layer(ctx_, parts);
    layer.move_to(ctx_.device());
    weights_.bytes += layer.bytes();
    for (const Recipe recipe : layer.recipes()) weights_.recipes.push_back(recipe);
    return layer;
  }

  Tensor gain(const std::string& name, int64_t size) {
    Tensor values = checkpoint_.floats(name + ".weight", {size}).to(ctx_.device());
    weights_.bytes += values.bytes();
    return values;
  }

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  const Config& config_;
  std::string root_;
  Weights weights_;
};

}  // namespace

Weights Weights::load(Context& ctx, const io::Checkpoint& checkpoint, const Config& config,
                      const LoadProgress& progress) {
  return Loader(ctx, checkpoint, config).load(progress);
}

Weights Weights::load_layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, int64_t index) {
  return Loader(ctx, checkpoint, config).load_layer(index);
}

}  // namespace halfbyte::models::qwen
