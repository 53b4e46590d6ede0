// What comes before q and k are rounded to int8, in dense and in block-sparse attention: see `attention_recipe.h`.
#pragma once

#include "kernels/attention_recipe.h"
#include "kernels/gpu/head_transform.cuh"
#include "kernels/gpu/sm80/quantized_attention.h"

namespace halfbyte::kernels::sm80 {

static_assert(kScoreRotation == kChunk, "a thread rotates its own chunk");

/// Aligned bf16 heads of 128, with a transform that `HeadTransformView` can apply.
struct ScoreInputs {
  Rows q, k;
  int queries, keys, heads_per_key;
  HeadTransformView transform;

  struct Chunks {
    Chunk q, k;
  };

  ScoreInputs(const Heads& heads, const HeadTransform& transform)
      : q(heads.q),
        k(heads.k),
        queries(static_cast<int>(heads.q.rows())),
        keys(static_cast<int>(heads.k.rows())),
        heads_per_key(static_cast<int>(heads.query_heads() / heads.key_heads())),
        transform(transform, kQuantizedHeadDim) {}

  /// Transformed, and rounded as `transform_heads` would store them. With a transform the two rows are the same.
  __device__ __forceinline__ Chunks load(int q_row, int k_row, int q_head, int k_head, int channel) const {
    Chunks chunks{load_bf16_chunk(q.at<uint16_t>(q_row, q_head * kQuantizedHeadDim + channel)),
                  load_bf16_chunk(k.at<uint16_t>(k_row, k_head * kQuantizedHeadDim + channel))};
    transform.apply(chunks.q, chunks.k, k_row, channel);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      chunks.q[i] = DeviceRoundToBf16{}(chunks.q[i]), chunks.k[i] = DeviceRoundToBf16{}(chunks.k[i]);
    return chunks;
  }
};

/// A view of `sample_score_balance`'s result.
struct ScoreBalance {
  enum Vector : uint8_t { kKeyMeans, kKeyFactors, kQueryFactors, kVectors };

  float* table;

  __device__ void set(int key_head, int channel, float key_mean, float balance) const {
    *at(key_head, kKeyMeans, channel) = DeviceRoundToBf16{}(key_mean);
    *at(key_head, kKeyFactors, channel) = 1 / balance;
    *at(key_head, kQueryFactors, channel) = balance / kScoreRotation;
  }

  __device__ __forceinline__ void apply_to_query(Chunk& q, int key_head, int channel) const {
    const Chunk factors = load_f32_chunk(at(key_head, kQueryFactors, channel));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) q[i] *= factors[i];
    rotate_scores(q.values);
  }

  __device__ __forceinline__ void apply_to_key(Chunk& k, int key_head, int channel) const {
    const Chunk means = load_f32_chunk(at(key_head, kKeyMeans, channel));
    const Chunk factors = load_f32_chunk(at(key_head, kKeyFactors, channel));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) k[i] = (k[i] - means[i]) * factors[i];
    rotate_scores(k.values);
  }

  __device__ float* at(int key_head, Vector vector, int channel) const {
    return table + (key_head * kVectors + vector) * kQuantizedHeadDim + channel;
  }
};

/// Gives aligned heads. Unless it `may_fuse` and suits `ScoreInputs`, the transform is applied here and becomes the
/// identity.
Heads fuse_transform(Context& ctx, const Heads& heads, HeadTransform& transform, bool may_fuse = true);

Tensor sample_score_balance(Context& ctx, const Heads& heads, const HeadTransform& transform);

}  // namespace halfbyte::kernels::sm80
