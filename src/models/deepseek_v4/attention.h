#pragma once

#include <cstdint>
#include <memory>

#include "models/deepseek_v4/attention_cache.h"
#include "models/deepseek_v4/config.h"
#include "nn/loader.h"
#include "nn/probe.h"

namespace halfbyte::models::deepseek_v4 {

/// One attention layer, from its normed input to the output of `wo_b`: sliding, CSA or HCA. It holds weights only.
///
/// Its stages, in order. Watching them changes no bit; all but the two dense views may be replaced.
///
///   q               [rows, heads, head_dim]    after the per-head norm and RoPE
///   kv              [rows, head_dim]           after the norm and RoPE, as the cache holds it
///   compressed_kv   [closed, head_dim]         the rows that this call closes, if any
///   index_k         [closed, index_head_dim]   likewise
///   index_scores    f32 [rows, visible]        dense view; 0 where a row is not yet visible
///   index_choices   i32 [rows, index_topk]     the chosen compressed rows in rising order, then -1
///   index_mask      f32 [rows, visible]        dense view; 1 where chosen
///   attn_out        [rows, heads, head_dim]    before the inverse RoPE
///   attn_unrotated  [rows, heads, head_dim]
///   wo_a            [rows, output_groups * output_rank]
///   wo_b            [rows, hidden]
///
/// `visible` is what the call's furthest row sees, so it differs between calls; `nn::Recorder` pads with zeros.
class Attention {
 public:
  /// `loader` stands under "layers.N.attn.".
  Attention(const nn::Loader& loader, const Config& config, const LayerConfig& layer);

  /// x: [rows, hidden]. The rows are one run of one sequence, or else each belongs to another sequence. Each goes on
  /// where its sequence in `cache` ended, or starts it again at position 0. `cache` has room for them.
  Tensor forward(Context& ctx, const Tensor& x, const TokenPositions& places, AttentionCache& cache,
                 const nn::Probe& probe) const;

 private:
  struct Weights;
  class Step;

  std::shared_ptr<const Weights> weights_;
};

}  // namespace halfbyte::models::deepseek_v4
