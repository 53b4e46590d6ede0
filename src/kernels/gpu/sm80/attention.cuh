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

/// The running softmax of a thread's rows, two for each MMA of `kSlabs`: turns scores into weights, and rescales what
/// was summed under an earlier `largest`. `totals` are this thread's shares. The whole warp calls it.
template <int kSlabs, int kScoreEights, int kSumEights>
__device__ __forceinline__ void advance_softmax(float (&scores)[kSlabs][kScoreEights][4],
                                                float (&sums)[kSlabs][kSumEights][4], float scale,
                                                float (&largest)[2 * kSlabs], float (&totals)[2 * kSlabs]) {
  const auto score = [&](int line, int i) -> float& { return scores[line / 2][i / 2][line % 2 * 2 + i % 2]; };
  // A window may hide a whole tile.
  const auto offset_of = [](float top) { return top == -INFINITY ? 0 : top; };
  float tops[2 * kSlabs];
  bool rises = false;
#pragma unroll
  for (int line = 0; line < 2 * kSlabs; ++line) {
    tops[line] = score(line, 0);
#pragma unroll
    for (int i = 1; i < kScoreEights * 2; ++i) tops[line] = fmaxf(tops[line], score(line, i));
    tops[line] *= scale;
    rises |= tops[line] > largest[line];
  }
  // Most tiles of a long row hold no new maximum.
  if (__any_sync(0xFFFFFFFFU, rises)) {
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line) {
      const float raised = fmaxf(largest[line], reduce_lanes<Max>(tops[line], 4));
      const float earlier = fast_exp2(largest[line] - offset_of(raised));
      largest[line] = raised;
      totals[line] *= earlier;
#pragma unroll
      for (int i = 0; i < kSumEights * 2; ++i) sums[line / 2][i / 2][line % 2 * 2 + i % 2] *= earlier;
    }
  }
#pragma unroll
  for (int i = 0; i < kScoreEights * 2; ++i) {
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line)
      totals[line] += score(line, i) = fast_exp2(fmaf(score(line, i), scale, -offset_of(largest[line])));
  }
}

}  // namespace halfbyte::kernels::sm80
