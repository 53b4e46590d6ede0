#include "models/deepseek_v4/attention.h"

#include <utility>
#include <vector>

#include "core/error.h"
#include "nn/fusion.h"
#include "nn/rope.h"
#include "ops/indexed_attention.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

struct CompressorWeights {
  Tensor bias;
  Tensor gain;
};

/// Hands out the outputs of merged layers in their order.
class Columns {
 public:
  explicit Columns(Tensor all) : all_(std::move(all)) {}

  Tensor take(int64_t count) {
    taken_ += count;
    return all_.slice_cols(taken_ - count, taken_);
  }

 private:
  Tensor all_;
  int64_t taken_ = 0;
};

std::vector<float> frequencies_of(const RopeConfig& rope, int64_t rope_dim) {
  std::vector<float> frequencies = nn::rope_frequencies(rope.theta, rope_dim);
  if (rope.factor != 1) {
    nn::slow_by_yarn(frequencies, rope.theta,
                     {rope.factor, rope.original_positions, rope.beta_fast, rope.beta_slow, rope.truncate});
  }
  return frequencies;
}

/// What a grouped GEMM cannot take as it is stored becomes plain f32.
QuantMatrix load_grouped(const nn::Loader& loader, const Config& config) {
  const LinearWeights layer = loader.read_layer("wo_a");
  require(!layer.pre_quant_scale && !layer.rotation, loader.checkpoint().path(), ": ",
          loader.spec("wo_a").stored_name(),
          " has a pre_quant_scale or a rotation, but its groups read different inputs and can take neither");
  const QuantMatrix& matrix = layer.matrix;
  const bool is_usable = matrix.rotation_group == 0 && (!is_fp4(matrix.format) || config.output_rank % kTileRows == 0);
  return loader.place(is_usable ? matrix : QuantMatrix::dense(matrix.dequantize(loader.context().threads())));
}

}  // namespace

struct Attention::Weights {
  Config config;
  LayerConfig layer;
  Tensor frequencies;
  nn::Linear from_input;     ///< wq_a, wkv, then each compressor's wkv and wgate, then the indexer's weights_proj
  nn::Linear from_low_rank;  ///< wq_b, then the indexer's
  Tensor q_gain;
  Tensor kv_gain;
  CompressorWeights compressor;
  CompressorWeights index_compressor;
  Tensor sinks;
  QuantMatrix wo_a;
  nn::TensorSpec wo_a_spec;
  nn::Linear wo_b;
};

/// One call's way from the input to the heads' results.
class Attention::Step {
 public:
  Step(Context& ctx, const Weights& weights, AttentionCache& cache, const nn::Probe& probe)
      : ctx_(ctx), weights_(weights), config_(weights.config), cache_(cache), probe_(probe) {}

  Tensor run(const Tensor& x, const TokenPositions& places) {
    Columns projected(nn::project(ctx_, probe_, weights_.from_input, x));
    const RowSource low_rank = RowSource::norm(projected.take(config_.query_rank), weights_.q_gain, config_.eps);
    visible_ = update_cache(projected, places, low_rank);

    Columns queries(probe_.choose(weights_.from_low_rank, visible_.low_rank)(ctx_, visible_.low_rank));
    const Tensor q = queries.take(config_.heads * config_.head_dim);
    IndexedAttention attention{
        q, {true, config_.eps, visible_.rotation}, {visible_.window}, weights_.sinks, visible_.rotation};
    watch_queries(attention);
    watch_cache();
    if (weights_.layer.compresses()) attention.lists[1] = all_visible(cache_.compressed());
    if (weights_.layer.has_indexer()) {
      choose_rows({queries.take(config_.index_heads * config_.index_head_dim), projected.take(config_.index_heads),
                   visible_.rotation, all_visible(cache_.index_keys())},
                  attention.lists[1]);
    }
    return watch_heads("attn_unrotated", watch_result(ops::indexed_attention(ctx_, attention)));
  }

 private:
  VisibleRows update_cache(Columns& projected, const TokenPositions& places, const RowSource& low_rank) {
    const auto compressor = [&](const CompressorWeights& weights, const AttentionCache::Compressed& kept) {
      if (!weights.bias) return Compressor{};
      const int64_t cols = weights.bias.cols();
      return Compressor{projected.take(cols), projected.take(cols), weights.bias, weights.gain, kept.rows, kept.open};
    };
    update_ = {places,
               weights_.frequencies,
               config_.eps,
               {projected.take(config_.head_dim), weights_.kv_gain, cache_.window(), config_.window},
               {compressor(weights_.compressor, cache_.compressed()),
                compressor(weights_.index_compressor, cache_.index_keys())},
               low_rank};
    return ops::update_cache(ctx_, update_);
  }

  RowList all_visible(const AttentionCache::Compressed& kept) const {
    return {kept.rows, visible_.compressed_spans, {}, kept.rows.rows() / cache_.sequences()};
  }

  void choose_rows(const IndexQuery& query, RowList& list) const {
    watch_scores(ctx_, probe_, query);
    const bool takes_all = list.most <= config_.index_topk;
    if (takes_all && !probe_.wants("index_choices") && !probe_.wants("index_mask")) return;
    list.indices = probe_(ctx_, "index_choices", ops::topk_keys(ctx_, query, config_.index_topk));
    list.most = config_.index_topk;
    watch_mask(ctx_, probe_, list.indices, list.spans);
  }

  void watch_cache() const {
    watch_window(ctx_, probe_, update_, visible_);
    watch_closed_rows(ctx_, probe_, "compressed_kv", update_.places, update_.compressors[0]);
    watch_closed_rows(ctx_, probe_, "index_k", update_.places, update_.compressors[1]);
  }

  Tensor watch_heads(std::string_view name, const Tensor& heads) const {
    return probe_(ctx_, name, heads.reshape({heads.rows(), config_.heads, config_.head_dim})).reshape(heads.shape());
  }

  /// The kernel turns q as it reads it, so this stage is computed on the side, and used only if it is replaced.
  void watch_queries(IndexedAttention& attention) const {
    if (!probe_.wants("q")) return;
    const Tensor shown = ops::turn_heads(ctx_, attention.q, config_.head_dim, attention.turn);
    if (const Tensor kept = watch_heads("q", shown); kept.data() != shown.data()) {
      attention.q = kept;
      attention.turn = {};
    }
  }

  /// Likewise for the result before its inverse RoPE.
  Tensor watch_result(const Tensor& unrotated) const {
    if (!probe_.wants("attn_out")) return unrotated;
    const Tensor shown = ops::turn_heads(ctx_, unrotated, config_.head_dim, {.rotation = visible_.rotation});
    const Tensor kept = watch_heads("attn_out", shown);
    if (kept.data() == shown.data()) return unrotated;
    return ops::turn_heads(ctx_, kept, config_.head_dim, {.rotation = visible_.rotation, .inverse = true});
  }

  Context& ctx_;
  const Weights& weights_;
  const Config& config_;
  AttentionCache& cache_;
  const nn::Probe& probe_;
  CacheUpdate update_;
  VisibleRows visible_;
};

Attention::Attention(const nn::Loader& loader, const Config& config, const LayerConfig& layer) {
  const auto weights = std::make_shared<Weights>();
  std::vector<std::string_view> from_input{"wq_a", "wkv"};
  std::vector<std::string_view> from_low_rank{"wq_b"};
  if (layer.compresses()) {
    from_input.insert(from_input.end(), {"compressor.wkv", "compressor.wgate"});
    weights->compressor = {loader.floats("compressor.ape"), loader.floats("compressor.norm.weight")};
  }
  if (layer.has_indexer()) {
    from_input.insert(from_input.end(), {"indexer.compressor.wkv", "indexer.compressor.wgate", "indexer.weights_proj"});
    from_low_rank.emplace_back("indexer.wq_b");
    weights->index_compressor = {loader.floats("indexer.compressor.ape"),
                                 loader.floats("indexer.compressor.norm.weight")};
  }
  weights->config = config;
  weights->layer = layer;
  weights->frequencies = loader.place(Tensor::from(frequencies_of(config.rope(layer), config.rope_dim)));
  weights->from_input = loader.linear_of(from_input);
  weights->from_low_rank = loader.linear_of(from_low_rank);
  weights->q_gain = loader.floats("q_norm.weight");
  weights->kv_gain = loader.floats("kv_norm.weight");
  weights->sinks = loader.floats("attn_sink");
  weights->wo_a = load_grouped(loader, config);
  weights->wo_a_spec = loader.spec("wo_a");
  weights->wo_b = loader.linear("wo_b");
  weights_ = weights;
}

Tensor Attention::forward(Context& ctx, const Tensor& x, const TokenPositions& places, AttentionCache& cache,
                          const nn::Probe& probe) const {
  Tensor heads = Step(ctx, *weights_, cache, probe).run(x, places);
  const QuantMatrix& wo_a = probe.choose(weights_->wo_a, weights_->wo_a_spec, heads);
  const Tensor grouped = probe(ctx, "wo_a", ops::grouped_linear(ctx, std::exchange(heads, {}), wo_a));
  return nn::apply_layer(ctx, probe, "wo_b", weights_->wo_b, RowSource::plain(grouped));
}

}  // namespace halfbyte::models::deepseek_v4
