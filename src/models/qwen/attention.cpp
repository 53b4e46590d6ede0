#include "models/qwen/attention.h"

#include "nn/fusion.h"
#include "ops/attention.h"

namespace halfbyte::models::qwen {
namespace {

class Attention final : public Mixer {
 public:
  Attention(const Reader& reader, const Config& config, int64_t window)
      : head_dim_(config.head_dim),
        queries_(config.query_heads * head_dim_),
        keys_(config.key_heads * head_dim_),
        window_(window),
        eps_(config.eps),
        qkv_(reader.linear({{"self_attn.q_proj", queries_}, {"self_attn.k_proj", keys_}, {"self_attn.v_proj", keys_}},
                           config.hidden, config.attention_bias)),
        q_norm_(config.head_norms ? reader.gain("self_attn.q_norm", head_dim_) : Tensor()),
        k_norm_(config.head_norms ? reader.gain("self_attn.k_norm", head_dim_) : Tensor()),
        out_(reader.linear({{"self_attn.o_proj", config.hidden}}, queries_, config.attention_bias)) {}

  Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                const nn::Probe& probe) const override {
    const Tensor qkv = nn::apply_layer(ctx, probe, "qkv", qkv_, x);
    Heads heads{qkv.slice_cols(0, queries_), qkv.slice_cols(queries_, queries_ + keys_),
                qkv.slice_cols(queries_ + keys_, queries_ + 2 * keys_), head_dim_};
    ops::transform_heads(ctx, heads, {q_norm_, k_norm_, eps_, inputs.rotation});
    heads.q = probe(ctx, "q", heads.q);
    heads.k = probe(ctx, "k", heads.k);
    ops::append_to_cache(ctx, heads, inputs.places, inputs.past);
    if (inputs.wanted == 0) return {};

    const auto wanted = [&](const Tensor& rows) { return last_rows(rows, inputs.wanted); };
    const RowPlaces places{wanted(inputs.places.sequences), wanted(inputs.places.positions), inputs.places.one_run};
    const Tensor mixed =
        probe(ctx, "attention", ops::cached_attention(ctx, wanted(heads.q), places, inputs.past, window_));
    return nn::add_layer(ctx, probe, "attention_out", {wanted(h)}, out_, RowSource::plain(mixed));
  }

  WeightList weights() override { return {{&q_norm_, &k_norm_}, {&qkv_, &out_}}; }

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

std::unique_ptr<Mixer> read_attention(const Reader& reader, int64_t window) {
  return std::make_unique<Attention>(reader, reader.config(), window);
}

}  // namespace halfbyte::models::qwen
