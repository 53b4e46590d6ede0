#include "ops/attention.h"

#include <cmath>

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/vae.h"
#include "ops/checks.h"

namespace halfbyte::ops {
namespace {

/// GPUs hold a list's entries in 16 bits.
constexpr int64_t kMaxSparseBlocks = 32768;

void check_head_counts(int64_t query_cols, int64_t key_cols, int64_t head_dim) {
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "attention: heads may have 1 to ", kMaxHeadDim, " channels, not ",
          head_dim);
  require(key_cols % head_dim == 0 && query_cols % key_cols == 0, "attention: ", query_cols, " query and ", key_cols,
          " key channels do not form groups of heads of ", head_dim);
}

void check_heads(const Checks& check, const Heads& heads) {
  heads.head_dim == kF16HeadDim ? check.activations_or_f16("q", heads.q) : check.activations("q", heads.q);
  check.activations_or_f16("k", heads.k);
  check.matrix("k", heads.k, heads.q.dtype(), Checks::kAny, heads.k.cols());
  check.matrix("v", heads.v, heads.q.dtype(), heads.k.rows(), heads.k.cols());
  check_head_counts(heads.q.cols(), heads.k.cols(), heads.head_dim);
}

void check_transform(const Checks& check, const Heads& heads, const HeadTransform& transform) {
  if (transform.is_identity()) return;
  check.matrix("k", heads.k, heads.q.dtype(), heads.q.rows(), heads.k.cols());
  if (transform.q_gain) {
    check.vector("q_gain", transform.q_gain, DType::f32, heads.head_dim);
    check.vector("k_gain", transform.k_gain, DType::f32, heads.head_dim);
  }
  if (!transform.rotation) return;
  const int64_t channels = transform.rotation.cols();
  require(channels % 2 == 0 && channels <= heads.head_dim, "attention: RoPE on ", channels,
          " channels does not fit heads of ", heads.head_dim);
  check.vector("rotation", transform.rotation, DType::f32, heads.q.rows() * channels);
}

void check_sparsity(const Checks& check, const Heads& heads, const BlockSparsity& sparsity) {
  const int64_t query_blocks = sparsity.blocks(heads.q.rows()), key_blocks = sparsity.blocks(heads.k.rows());
  require(std::max(query_blocks, key_blocks) <= kMaxSparseBlocks, "attention: block-sparse attention takes at most ",
          kMaxSparseBlocks * kSparseBlock, " tokens");
  require(heads.q.rows() == heads.k.rows() || (sparsity.method == SparseMethod::blocks && !sparsity.row_map),
          "attention: routing needs as many queries as keys, not ", heads.q.rows(), " and ", heads.k.rows());
  require(std::isfinite(sparsity.tau) && sparsity.prefix_blocks >= 0 && sparsity.top_k >= 0,
          "attention: tau must be finite, and the prefix and top-k must not be negative");
  HB_ASSERT(sparsity.method != SparseMethod::blocks || sparsity.block_mask);
  HB_ASSERT(sparsity.method == SparseMethod::vsa || !sparsity.gate);
  const Shape mask_shape{heads.query_heads(), query_blocks, key_blocks};
  for (const Tensor& mask : {sparsity.block_mask, sparsity.chosen_blocks}) {
    if (!mask) continue;
    require(mask.shape() == mask_shape, "attention: the mask of blocks is ", mask.shape(), ", but must be ", mask_shape,
            ": heads, and blocks of ", kSparseBlock, " queries and keys");
    check.vector("the mask of blocks", mask, DType::u8, mask.size());
  }
  if (sparsity.gate) check.matrix("gate", sparsity.gate, heads.q.dtype(), heads.q.rows(), heads.q.cols());
  if (sparsity.row_map) check.vector("row_map", sparsity.row_map, DType::i32, key_blocks * kSparseBlock);
  if (sparsity.pair_count) check.vector("pair_count", sparsity.pair_count, DType::i64, 1);
}

void check_cache(const Checks& check, const Tensor& x, const TokenPositions& places, const KvCache& cache) {
  check.activations("the new rows", x);
  check.vector("sequences", places.sequences, DType::i32, x.rows());
  check.vector("positions", places.positions, DType::i32, x.rows());
  HB_ASSERT(cache.keys.rank() == 3 && cache.keys.shape() == cache.values.shape());
  check.vector("the key cache", cache.keys, x.dtype(), cache.keys.size());
  check.vector("the value cache", cache.values, x.dtype(), cache.keys.size());
  if (cache.first_slots) check.vector("first_slots", cache.first_slots, DType::i32, cache.first_slots.size());
}

void attend_in_sequences(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) {
  const int64_t length = options.sequence_rows;
  require(length > 0 && out.rows() % length == 0 && heads.k.rows() == out.rows(), "attention: ", out.rows(),
          " queries and ", heads.k.rows(), " keys do not form sequences of ", length);
  transform_heads(ctx, heads, options.transform);
  const kernels::Backend& backend = kernels::backend(ctx);
  if (options.mode == AttentionMode::exact && backend.try_batched_attention(ctx, heads, out.rows() / length, out))
    return;
  for (int64_t first = 0; first < out.rows(); first += length) {
    const auto own = [&](const Tensor& all) { return all.slice_rows(first, first + length); };
    backend.attention(ctx, {own(heads.q), own(heads.k), own(heads.v), heads.head_dim}, {.mode = options.mode},
                      own(out));
  }
}

}  // namespace

Tensor rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude) {
  const Checks check(ctx, "rope_table");
  check.vector("positions", positions, DType::i32, positions.size());
  check.vector("frequencies", frequencies, DType::f32, frequencies.size());
  Tensor out = ctx.empty({positions.size(), frequencies.size(), 2}, DType::f32);
  if (out.size() > 0) kernels::backend(ctx).rope_table(ctx, positions, frequencies, amplitude, out);
  return out;
}

void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) {
  const Checks check(ctx, "transform_heads");
  check_heads(check, heads);
  check_transform(check, heads, transform);
  if (heads.q.rows() > 0 && !transform.is_identity()) kernels::backend(ctx).transform_heads(ctx, heads, transform);
}

void append_to_cache(Context& ctx, const Heads& heads, const TokenPositions& places, const KvCache& cache) {
  const Checks check(ctx, "append_to_cache");
  check_heads(check, heads);
  check_cache(check, heads.k, places, cache);
  HB_ASSERT(cache.keys.dim(0) == heads.key_heads() && cache.keys.dim(2) == heads.head_dim);
  if (heads.k.rows() > 0) kernels::backend(ctx).append_to_cache(ctx, heads, places, cache);
}

void transform_and_append(Context& ctx, const Heads& heads, const HeadTransform& transform,
                          const TokenPositions& places, const KvCache& cache) {
  const Checks check(ctx, "transform_and_append");
  check_heads(check, heads);
  check_transform(check, heads, transform);
  check_cache(check, heads.k, places, cache);
  HB_ASSERT(cache.keys.dim(0) == heads.key_heads() && cache.keys.dim(2) == heads.head_dim);
  if (heads.k.rows() == 0 || kernels::backend(ctx).try_transform_and_append(ctx, heads, transform, places, cache))
    return;
  transform_heads(ctx, heads, transform);
  append_to_cache(ctx, heads, places, cache);
}

Tensor cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window, const Tensor& sinks) {
  const Checks check(ctx, "cached_attention");
  check.activations("q", q);
  check_cache(check, q, places, cache);
  check_head_counts(q.cols(), cache.keys.dim(0) * cache.keys.dim(2), cache.keys.dim(2));
  HB_ASSERT(window >= 0);
  if (sinks) check.vector("sinks", sinks, DType::f32, q.cols() / cache.keys.dim(2));
  Tensor out = ctx.empty(q.shape(), q.dtype());
  if (out.size() > 0) kernels::backend(ctx).cached_attention(ctx, q, places, cache, window, sinks, out);
  return out;
}

Tensor attention(Context& ctx, const Heads& heads, const AttentionOptions& options, Tensor out) {
  const Checks check(ctx, "attention");
  check_heads(check, heads);
  check_transform(check, heads, options.transform);
  check_attention_mode(ctx, options.mode, heads.q.dtype(), heads.head_dim);
  require(heads.k.rows() > 0 || heads.q.rows() == 0, "attention: there are queries but no keys");
  HB_ASSERT(heads.q.dtype() != DType::f16 || (!options.log_sums && !options.sparsity));
  if (options.log_sums) {
    HB_ASSERT(options.mode == AttentionMode::exact && options.sequence_rows == 0);
    check.matrix("k", heads.k, heads.q.dtype(), heads.q.rows(), heads.q.cols());
    check.vector("log_sums", options.log_sums, DType::f32, heads.query_heads() * heads.q.rows());
  }
  if (!out) out = ctx.empty(heads.q.shape(), heads.q.dtype());
  check.matrix("out", out, heads.q.dtype(), heads.q.rows(), heads.q.cols());
  if (out.size() == 0) return out;
  if (options.sparsity) {
    HB_ASSERT(options.sequence_rows == 0 && !options.log_sums);
    check_sparsity(check, heads, options.sparsity);
    kernels::backend(ctx).block_sparse_attention(ctx, heads, options, out);
  } else if (options.sequence_rows == 0) {
    kernels::backend(ctx).attention(ctx, heads, options, out);
  } else {
    attend_in_sequences(ctx, heads, options, out);
  }
  return out;
}

int64_t block_sparse_scratch_bytes(int64_t heads, int64_t head_dim, int64_t blocks, AttentionMode mode) {
  const int64_t qkv_bytes = mode == AttentionMode::exact ? 6 : mode == AttentionMode::int8 ? 4 : 3;
  const int64_t padded = round_up(blocks + 2, kSparseBlock);
  // A record has 512 bytes of scales and weights. Sol's means take a record for each 64 blocks.
  const int64_t records = (blocks + padded / kSparseBlock) * (qkv_bytes * kSparseBlock * head_dim + 512);
  const int64_t means_and_coarse = 16 * (blocks + 2) * head_dim, lists = 3 * (blocks + 2) * padded;
  const int64_t logits = 4 * blocks * padded;
  return heads * (records + means_and_coarse + lists) + std::min(heads * logits, std::max(logits, kRoutingLogitBytes));
}

void check_attention_mode(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) {
  if (kernels::backend(ctx).offers(ctx, mode, dtype, head_dim)) return;
  fail("--attention ", name_of(mode), " needs an NVIDIA GPU and a build for ",
       mode == AttentionMode::int8 ? "sm_80" : "sm_89",
       " or later, --kernels best or portable, bf16 and heads of 128; this run has ",
       ctx.device().is_gpu() ? ctx.gpu().name : name_of(ctx.device()), ", ", name_of(ctx.options().kernels), ", ",
       name_of(dtype), " and ", head_dim, ". Use --attention exact",
       kernels::backend(ctx).offers(ctx, AttentionMode::int8, dtype, head_dim) ? " or int8" : "");
}

}  // namespace halfbyte::ops
