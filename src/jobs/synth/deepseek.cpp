#include "jobs/synth/deepseek.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"
#include "models/deepseek_v4/config.h"
#include "models/deepseek_v4/reader.h"

namespace halfbyte::jobs {
namespace {

namespace v4 = models::deepseek_v4;

constexpr int64_t kHcaRatio = 128;
constexpr int64_t kFp8Block = 128;
constexpr int64_t kExpertsPerToken = 6;

/// What differs between the two models.
struct Release {
  int64_t hidden;
  int64_t heads;
  int64_t query_rank;
  int64_t output_groups;
  int64_t index_topk;
  int64_t experts;
  int64_t intermediate;
  double routed_scale;
  int64_t first_ratio;  ///< of layers 0 and 1
};

constexpr Release kPro{7168, 128, 1536, 16, 1024, 384, 3072, 2.5, kHcaRatio};
constexpr Release kFlash{4096, 64, 1024, 8, 512, 256, 2048, 1.5, 0};

Json write_config(const Release& release, int64_t layers, int64_t experts) {
  Json::Array ratios;
  for (int64_t layer = 0; layer < layers; ++layer)
    ratios.emplace_back(layer < 2 ? release.first_ratio : layer % 2 == 0 ? v4::kCsaRatio : kHcaRatio);
  const Json::Object yarn{{"type", "yarn"},
                          {"factor", 16},
                          {"original_max_position_embeddings", 65536},
                          {"beta_fast", 32},
                          {"beta_slow", 1}};
  return Json::Object{{"architectures", Json::Array{"DeepseekV4ForCausalLM"}},
                      {"model_type", "deepseek_v4"},
                      {"vocab_size", 129280},
                      {"hidden_size", release.hidden},
                      {"num_hidden_layers", layers},
                      {"num_attention_heads", release.heads},
                      {"num_key_value_heads", 1},
                      {"head_dim", 512},
                      {"qk_rope_head_dim", 64},
                      {"q_lora_rank", release.query_rank},
                      {"o_groups", release.output_groups},
                      {"o_lora_rank", 1024},
                      {"sliding_window", 128},
                      {"compress_ratios", ratios},
                      {"index_n_heads", 64},
                      {"index_head_dim", 128},
                      {"index_topk", release.index_topk},
                      {"rope_theta", 10000},
                      {"compress_rope_theta", 160000},
                      {"rope_scaling", yarn},
                      {"max_position_embeddings", 1048576},
                      {"n_routed_experts", experts},
                      {"n_shared_experts", 1},
                      {"num_experts_per_tok", std::min(kExpertsPerToken, experts)},
                      {"num_hash_layers", 3},
                      {"moe_intermediate_size", release.intermediate},
                      {"routed_scaling_factor", release.routed_scale},
                      {"scoring_func", "sqrtsoftplus"},
                      {"swiglu_limit", 10.0},
                      {"hc_mult", 4},
                      {"hc_sinkhorn_iters", 20},
                      {"hc_eps", 1e-6},
                      {"rms_norm_eps", 1e-6},
                      {"bos_token_id", 0},
                      {"eos_token_id", 1},
                      {"tie_word_embeddings", false},
                      {"torch_dtype", "bfloat16"}};
}

class Describer {
 public:
  Describer(const Json& config, const SynthOptions& options)
      : config_(v4::Config::read(config)),
        is_official_(options.format == Format::mxfp4),
        random_(options.seed),
        inventory_{.dialect = is_official_ ? io::Dialect::deepseek : io::Dialect::modelopt, .config = config} {}

  SynthInventory describe() {
    for (const char* name : {"embed", "head"})
      inventory_.tensors.push_back(synth_table(stored(name), config_.vocabulary, config_.hidden));
    add_norm("norm", config_.hidden);
    add_connection("hc_head_", config_.streams, 1);
    for (size_t index = 0; index < config_.layers.size(); ++index) {
      const std::string layer = cat("layers.", index, ".");
      for (const char* site : {"attn", "ffn"}) {
        add_connection(cat(layer, "hc_", site, "_"), (2 + config_.streams) * config_.streams, 3);
        add_norm(cat(layer, site, "_norm"), config_.hidden);
      }
      add_attention(layer + "attn.", config_.layers[index]);
      add_experts(layer + "ffn.", config_.layers[index]);
    }
    if (is_official_) {
      inventory_.config.set("expert_dtype", "fp4");
      inventory_.config.set("quantization_config",
                            Json::Object{{"quant_method", "fp8"},
                                         {"fmt", "e4m3"},
                                         {"scale_fmt", "ue8m0"},
                                         {"weight_block_size", Json::Array{kFp8Block, kFp8Block}},
                                         {"activation_scheme", "dynamic"}});
    }
    return std::move(inventory_);
  }

 private:
  /// How DeepSeek's own files hold a matrix.
  enum class Official : uint8_t { bf16, fp8, mxfp4 };

  std::string stored(const std::string& name) const { return is_official_ ? name : v4::transformers_name(name); }

  void add_tensor(const std::string& name, Shape shape, DType dtype, float mean, float deviation) {
    inventory_.tensors.push_back({stored(name), std::move(shape), dtype, mean, deviation});
  }
  void add_norm(const std::string& name, int64_t size) { inventory_.tensors.push_back(synth_gain(stored(name), size)); }
  void add_dense(const std::string& name, int64_t rows, int64_t cols) {
    add_tensor(name + ".weight", {rows, cols}, DType::bf16, 0, keeping_size(cols));
  }

  void add_layer(const std::string& name, int64_t rows, int64_t cols, Official official) {
    if (!is_official_) {
      inventory_.layers.push_back({stored(name), rows, cols});
    } else if (official == Official::bf16) {
      add_dense(name, rows, cols);
    } else if (official == Official::mxfp4) {
      add_tensor(name + ".weight", {rows, cols / 2}, DType::i8, 0, 0);
      add_tensor(name + ".scale", {rows, cols / kMxBlock}, DType::e8m0, 0, keeping_size(cols));
    } else {
      // These scales suit E2M1's codes, so the E4M3 ones are given the same size.
      add_tensor(name + ".weight", {rows, cols}, DType::e4m3, 0, kCodeDeviation);
      add_tensor(name + ".scale", {ceil_div(rows, kFp8Block), cols / kFp8Block}, DType::e8m0, 0, keeping_size(cols));
    }
  }

  void add_connection(const std::string& prefix, int64_t outputs, int64_t scales) {
    const int64_t inputs = config_.streams * config_.hidden;
    add_tensor(prefix + "fn", {outputs, inputs}, DType::f32, 0, keeping_size(inputs));
    add_tensor(prefix + "base", {outputs}, DType::f32, 0, 0.5F);
    add_tensor(prefix + "scale", {scales}, DType::f32, 0.5F, 0.1F);
  }

  void add_compressor(const std::string& prefix, const v4::LayerConfig& layer, int64_t width) {
    const int64_t channels = layer.has_indexer() ? 2 * width : width;
    for (const char* name : {"wkv", "wgate"}) add_layer(prefix + name, channels, config_.hidden, Official::bf16);
    add_tensor(prefix + "ape", {layer.ratio, channels}, DType::f32, 0, 0.5F);
    add_norm(prefix + "norm", width);
  }

  void add_attention(const std::string& prefix, const v4::LayerConfig& layer) {
    const int64_t queries = config_.heads * config_.head_dim;
    const int64_t grouped = config_.output_groups * config_.output_rank;
    add_layer(prefix + "wq_a", config_.query_rank, config_.hidden, Official::fp8);
    add_norm(prefix + "q_norm", config_.query_rank);
    add_layer(prefix + "wq_b", queries, config_.query_rank, Official::fp8);
    add_layer(prefix + "wkv", config_.head_dim, config_.hidden, Official::fp8);
    add_norm(prefix + "kv_norm", config_.head_dim);
    add_tensor(prefix + "attn_sink", {config_.heads}, DType::f32, 0, 1);
    if (is_official_) {
      add_layer(prefix + "wo_a", grouped, queries / config_.output_groups, Official::fp8);
    } else {
      add_dense(prefix + "wo_a", grouped, queries / config_.output_groups);
    }
    add_layer(prefix + "wo_b", config_.hidden, grouped, Official::fp8);
    if (layer.compresses()) add_compressor(prefix + "compressor.", layer, config_.head_dim);
    if (!layer.has_indexer()) return;
    add_compressor(prefix + "indexer.compressor.", layer, config_.index_head_dim);
    add_layer(prefix + "indexer.wq_b", config_.index_heads * config_.index_head_dim, config_.query_rank, Official::fp8);
    add_layer(prefix + "indexer.weights_proj", config_.index_heads, config_.hidden, Official::bf16);
  }

  void add_expert(const std::string& prefix, Official official) {
    for (const char* name : {"w1", "w3"}) add_layer(prefix + name, config_.intermediate, config_.hidden, official);
    add_layer(prefix + "w2", config_.hidden, config_.intermediate, official);
  }

  /// Different experts for each token.
  Tensor hash_table(const Random& random) const {
    Tensor table = Tensor::empty({config_.vocabulary, config_.experts_per_token}, DType::i64);
    uint64_t draw = 0;
    for (int64_t id = 0; id < table.rows(); ++id) {
      auto* chosen = table.row<int64_t>(id);
      for (int64_t count = 0; count < table.cols();) {
        chosen[count] = static_cast<int64_t>(random.bits(draw++) % static_cast<uint64_t>(config_.experts));
        if (std::find(chosen, chosen + count, chosen[count]) == chosen + count) ++count;
      }
    }
    return table;
  }

  void add_experts(const std::string& prefix, const v4::LayerConfig& layer) {
    add_dense(prefix + "gate", config_.experts, config_.hidden);
    if (layer.hashed) {
      const Tensor table = hash_table(random_.fork(prefix));
      inventory_.tensors.push_back({stored(prefix + "gate.tid2eid"), table.shape(), DType::i64, 0, 0, table});
    } else {
      add_tensor(prefix + "gate.bias", {config_.experts}, DType::f32, 0, 0.02F);
    }
    for (int64_t expert = 0; expert < config_.experts; ++expert)
      add_expert(cat(prefix, "experts.", expert, "."), Official::mxfp4);
    add_expert(prefix + "shared_experts.", Official::fp8);
  }

  v4::Config config_;
  bool is_official_;
  Random random_;
  SynthInventory inventory_;
};

SynthInventory describe(const Release& release, int64_t layers, const SynthOptions& options) {
  require(options.experts >= 0 && options.experts <= release.experts, "this model has 1 to ", release.experts,
          " experts, not ", options.experts);
  const int64_t experts = options.experts > 0 ? options.experts : release.experts;
  return describe_deepseek_v4(write_config(release, layers, experts), options);
}

}  // namespace

SynthInventory describe_deepseek_v4(const Json& config, const SynthOptions& options) {
  return Describer(config, options).describe();
}

SynthInventory describe_deepseek_v4_pro(int64_t layers, const SynthOptions& options) {
  return describe(kPro, layers, options);
}

SynthInventory describe_deepseek_v4_flash(int64_t layers, const SynthOptions& options) {
  return describe(kFlash, layers, options);
}

}  // namespace halfbyte::jobs
