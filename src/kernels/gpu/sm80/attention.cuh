// What the tiled and the decoding attention share.
#pragma once

#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/shared_tile.cuh"

namespace halfbyte::kernels::sm80 {

inline bool has_tiled_heads(const AttentionView& view) {
  return view.q.is_bf16 && view.is_aligned && (view.head_dim == 64 || view.head_dim == 128 || view.head_dim == 256);
}

/// Attention over a cache, with each row's keys split over blocks. Returns false, having done nothing, if it has no
/// kernel for these heads.
bool try_decode_attention(Context& ctx, const AttentionView& view);

/// The running softmax of one of a thread's two rows of an MMA: turns its scores into weights, and rescales what was
/// summed under an earlier `largest`. `total` is this thread's share.
template <int kScoreEights, int kSumEights>
__device__ __forceinline__ void advance_softmax(float (&scores)[kScoreEights][4], float (&sums)[kSumEights][4],
                                                int line, float scale, float& largest, float& total) {
  const auto score = [&](int i) -> float& { return scores[i / 2][line * 2 + i % 2]; };
  float top = score(0);
#pragma unroll
  for (int i = 1; i < kScoreEights * 2; ++i) top = fmaxf(top, score(i));
  const float raised = fmaxf(largest, reduce_lanes<Max>(top, 4) * scale);
  const float offset = raised == -INFINITY ? 0 : raised;  // a window may hide a whole tile
  const float earlier = fast_exp2(largest - offset);
  largest = raised;
  total *= earlier;
#pragma unroll
  for (int i = 0; i < kScoreEights * 2; ++i) total += score(i) = fast_exp2(fmaf(score(i), scale, -offset));
#pragma unroll
  for (int i = 0; i < kSumEights * 2; ++i) sums[i / 2][line * 2 + i % 2] *= earlier;
}

}  // namespace halfbyte::kernels::sm80
