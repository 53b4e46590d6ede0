#include "ops/attention.h"
#include "models/qwen/layer.h"
#include "nn/cache.h"
#include "nn/fusion.h"

namespace halfbyte::models::qwen {
namespace {

class Attention final : public Mixer {
 public:
  Attention(const nn::Loader& loader, const Config& config, int64_t window)
      : head_dim_(config.head_dim),
        queries_(config.query_heads * head_dim_),
        keys_(config.key_heads * head_dim_),
        window_(window),
        eps_(config.eps),
        qkv_(loader.linear("qkv")),
        q_norm_(config.head_norms ? loader.floats("self_attn.q_norm.weight") : Tensor()),
        k_norm_(config.head_norms ? loader.floats("self_attn.k_norm.weight") : Tensor()),
        out_(loader.linear("attention_out")) {}

  Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                const nn::Probe& probe) const override {
    const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", qkv_, x);
    const int64_t first_key = qkv.cols() - 2 * keys_;  // any gates lie between the queries and the keys
    const Heads heads{qkv.slice_cols(0, queries_), qkv.slice_cols(first_key, first_key + keys_),
                      qkv.slice_cols(first_key + keys_, qkv.cols()), head_dim_};
    const Tensor q =
        nn::cache_heads(ctx, probe, heads, {q_norm_, k_norm_, eps_, inputs.rotation}, inputs.places, inputs.past);
    if (inputs.wanted == 0) return {};

    const TokenPositions places{inputs.wanted_rows(inputs.places.sequences),
                                inputs.wanted_rows(inputs.places.positions), inputs.places.one_run};
    RowSource mixed = RowSource::plain(
        probe(ctx, "attention", ops::cached_attention(ctx, inputs.wanted_rows(q), places, inputs.past, window_)));
    if (first_key > queries_) {
      const Tensor gates = inputs.wanted_rows(qkv).slice_cols(queries_, first_key);
      mixed = nn::stage(ctx, probe, "gated", RowSource::gate(mixed.x, gates));
    }
    return nn::add_layer(ctx, probe, "attention_out", {inputs.wanted_rows(h)}, out_, mixed);
  }

 private:
  int64_t head_dim_;
  int64_t queries_;
  int64_t keys_;
  int64_t window_;
  float eps_;
  nn::Linear qkv_;
  Tensor q_norm_;  ///< absent in Llama, as is `k_norm_`
  Tensor k_norm_;
  nn::Linear out_;
};

}  // namespace

std::unique_ptr<Mixer> load_attention(const nn::Loader& loader, const Config& config, int64_t window) {
  return std::make_unique<Attention>(loader, config, window);
}

}  // namespace halfbyte::models::qwen
