#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

/// The largest head that the attention kernels hold.
constexpr int64_t kMaxHeadDim = 512;

/// A `HeadTransform::rotation`: amplitude * (cos, sin) of position * frequency, the angle rounded to f32.
/// positions: i32 [rows]  frequencies: f32 [pairs]
Tensor rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude = 1);

/// Applies `transform` to q and k in place.
void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform);

/// Writes each row of k and v to its place. The caller keeps the places inside the cache.
void append_to_cache(Context& ctx, const Heads& heads, const TokenPositions& places, const KvCache& cache);

/// `transform_heads` and `append_to_cache` with the same bits, in one kernel where there is one. k is overwritten.
void transform_and_append(Context& ctx, const Heads& heads, const HeadTransform& transform,
                          const TokenPositions& places, const KvCache& cache);

/// softmax(q k^T / sqrt(head_dim)) v, each row over its sequence's cached keys up to its own position: all of them,
/// or the last `window`. The result has q's shape. `sinks`, f32 [heads], is one more logit in each head's softmax,
/// whose value is zero.
Tensor cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window = 0, const Tensor& sinks = {});

/// `transform_and_append` and `cached_attention` with their bits, in fewer launches where the kernels can.
Tensor attention_step(Context& ctx, const AttentionStep& step);

/// The transform, then softmax(q k^T / sqrt(head_dim)) v with no mask, in memory linear in the rows. The result has q's
/// shape, and goes to `out` if that is given. Without a transform, sequences or `log_sums`, q may have fewer rows than
/// k. `log_sums` needs one sequence, the exact mode and heads that are not grouped. Throws for a mode not offered.
Tensor attention(Context& ctx, const Heads& heads, const AttentionOptions& options = {}, Tensor out = {});

/// A bound on what block-sparse `attention` takes from a GPU's arena, beside its result.
int64_t block_sparse_scratch_bytes(int64_t heads, int64_t head_dim, int64_t blocks, AttentionMode mode);

/// Throws as `attention` would, so that a job can refuse before it loads anything.
void check_attention_mode(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim);

}  // namespace halfbyte::ops
