// The running softmax of block-sparse attention for a warp's 16 queries, on `mma.sync` and `wgmma` alike. A thread
// holds two rows, h = 0 and 1. As in `softmax.cuh`, an offset moves only when a weight would grow too large.
//
// An int8 score is never converted. It is summed on top of `kBias`, so that its bits are a float which grows with
// it, and one fused multiply-add gives the logit. In `int8-fp8` that float is subnormal, and so is the logit, whose
// bits are then the weight's byte.
#pragma once

#include "kernels/gpu/sm80/block_records.cuh"
#include "kernels/gpu/sm80/softmax.cuh"

namespace halfbyte::kernels::sm80 {

constexpr int kBlocksPerWindow = kTilesPerWindow * kKeyTile / kSparseBlock;

using BlockScores = Sums<float, kSparseBlock>;

/// Makes the scores of the keys whose bits are set minus infinity.
__device__ __forceinline__ void hide_keys(BlockScores& scores, uint2 hidden) {
  const uint32_t own[] = {hidden.x >> threadIdx.x % 4 * 2, hidden.y >> threadIdx.x % 4 * 2};
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    if ((own[i / 16] >> (i % 16 / 4 * 8 + i % 2) & 1) != 0) scores[i] = -INFINITY;
  }
}

template <class Format>
class BlockSoftmax {
 public:
  static constexpr int32_t kBias = Format::kFp8Values ? kScoreBias : 0x4B400000;
  static constexpr int kSteps = kSparseBlock / (Format::kFp8Values ? 32 : 16);
  using Weights = uint32_t[kSteps][4];

  Sums<float, kQuantizedHeadDim> sums{};
  Sums<float, 8> totals{};  ///< column 0 alone counts

  /// `q_scales` are those of the warp's rows.
  __device__ __forceinline__ void start(const float* q_scales, float score_scale) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      scales_[h] = Format::kInt8Scores ? q_scales[threadIdx.x % kWarpSize / 4 + 8 * h] * score_scale : score_scale;
      if (Format::kFp8Values) scales_[h] *= kBytesPerDoubling * float{kScoreBias};
      offsets_[h] = Range::from_doublings(0x1p24F);
    }
  }

  /// For each row: logit = score * factor + term + offset. A factor stays above zero, so that a hidden key's logit is
  /// minus infinity.
  struct Lines {
    float factors[2], terms[2];
  };

  /// `scale` is a key record's, and `doublings` are added to its base-2 logits.
  __device__ __forceinline__ Lines lines(float scale, float doublings) const {
    Lines out;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (Format::kFp8Values) {
        const float bias_bytes = whole_bias_bytes(scales_[h], scale);
        out.factors[h] = bias_bytes * (1.0F / kScoreBias);
        out.terms[h] = fmaf(doublings, kBytesPerDoubling, -bias_bytes) * E4m3Range::kUnit;
      } else if constexpr (Format::kInt8Scores) {
        out.factors[h] = fmaf(scales_[h], scale, 0x1p-60F);
        out.terms[h] = fmaf(out.factors[h], -__int_as_float(kBias), doublings);
      } else {
        out.factors[h] = scales_[h], out.terms[h] = doublings;
      }
    }
    return out;
  }

  /// Turns a block's scores into the first operands of the MMAs with V. `rescale(h, factor)` is called when the row's
  /// sums are multiplied.
  template <class Rescale>
  __device__ __forceinline__ void weigh(const BlockScores& scores, const Lines& lines, Weights& weights,
                                        Rescale rescale) {
    const float tops[] = {top_score<Format::kInt8Scores>(scores, 0), top_score<Format::kInt8Scores>(scores, 1)};
    float terms[] = {lines.terms[0] + offsets_[0], lines.terms[1] + offsets_[1]};
    const auto logit = [&](int h, float score) { return fmaf(score, lines.factors[h], terms[h]); };
    if (__any_sync(0xFFFFFFFFU, logit(0, tops[0]) > kHighest || logit(1, tops[1]) > kHighest)) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float top = reduce_lanes<Max>(tops[h], 4);
        const float peak = Range::doublings(fmaf(top, lines.factors[h], lines.terms[h]));
        const float lowered = Range::from_doublings(floorf(kPeakDoublings - peak));
        rescale(h, move_offset(h, logit(h, top) > kHighest ? lowered : offsets_[h]));
        terms[h] = lines.terms[h] + offsets_[h];
      }
    }
    const auto pair = [&](int i) { return make_float2(logit(i / 2 % 2, scores[i]), logit(i / 2 % 2, scores[i + 1])); };
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      if constexpr (Format::kFp8Values) {
        const int first = i / 2 * 8 + i % 2 * 2;
        weights[i / 4][i % 4] = push_bytes(push_bytes(0, pair(first + 4)), pair(first));
      } else {
        weights[i / 4][i % 4] = pack_bf16(fast_exp2(pair(2 * i).x), fast_exp2(pair(2 * i).y));
      }
    }
  }

  __device__ __forceinline__ float total(int h) const {
    return shuffle_from(totals[place(h, 0)], threadIdx.x % kWarpSize / 4 * 4);
  }

  /// The offset that lifts a row's `total` to 2^12, if it is less. Without that, a few dominant keys would leave the
  /// weights of all later ones below E4M3's range.
  __device__ __forceinline__ float relaxed_offset(int h, float total) const {
    return offsets_[h] + Range::from_doublings(total > 0 ? fmaxf(0, ceilf(kLeastTotalDoublings - __log2f(total))) : 0);
  }

  /// Returns the factor for sums that were made under the old offset, which `sums` and `totals` have received.
  __device__ __forceinline__ float move_offset(int h, float offset) {
    const float factor = fast_exp2(Range::doublings(offset - offsets_[h]));
    offsets_[h] = offset;
    totals[place(h, 0)] *= factor;
#pragma unroll
    for (int i = 0; i < kQuantizedHeadDim / 4; ++i) sums[place(h, i)] *= factor;
    return factor;
  }

 private:
  using Range = std::conditional_t<Format::kFp8Values, E4m3Range, Bf16Range>;
  static constexpr float kHighest = Format::kFp8Values ? 126 * E4m3Range::kUnit : Bf16Range::kHighest;
  static constexpr float kPeakDoublings = Format::kFp8Values ? 111.0F / kBytesPerDoubling : 0;
  static constexpr float kLeastTotalDoublings = 12;

  float scales_[2], offsets_[2];
};

/// Stores the warp's rows of query block `block`: row h is `means` * `factors[h]`, where a factor of 0 marks a row
/// without keys. `rows` are the thread's two rows of the output, and negative for padding.
template <class Format>
__device__ __forceinline__ void store_block_rows(const BlockSparseView& view, const BlockRecords<Format>& records,
                                                 int head, int block, const int (&rows)[2],
                                                 Sums<float, kQuantizedHeadDim>& means, const float (&factors)[2]) {
  constexpr int kCount = kQuantizedHeadDim / 4;
  // A thread's values i to i + 7 of a row are neighbouring channels.
  const auto channel = [](int i) { return i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8; };
  const auto four = [&](const float* vectors, int64_t index, int i) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(vectors + index * kQuantizedHeadDim + channel(i / 4 * 4)));
    return i % 4 == 0 ? x.x : i % 4 == 1 ? x.y : i % 4 == 2 ? x.z : x.w;
  };
  const auto eight = [&](const Rows& x, int row, int i) {
    return reinterpret_cast<uint4*>(x.at<uint16_t>(row, head * kQuantizedHeadDim) + channel(i / 8 * 8));
  };
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    float& value = means[place(i % 2, i / 2)];
    value *= factors[i % 2];
    if constexpr (Format::kFp8Values) {
      const int key_head = head / view.heads_per_key;
      const float restored =
          fmaf(value, four(records.v_scales, key_head, i / 2), four(records.v_means, key_head, i / 2));
      if (factors[i % 2] != 0) value = restored;
    }
  }
  if (view.gate) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const uint4 gates = __ldg(eight(view.gate, max(rows[i % 2], 0), i / 2));
      const uint32_t pairs[] = {gates.x, gates.y, gates.z, gates.w}, pair = pairs[i / 4 % 4];
      float& value = means[place(i % 2, i / 2)];
      value = fmaf(i / 2 % 2 == 0 ? low_bf16(pair) : high_bf16(pair), four(view.coarse, view.index(head, block), i / 2),
                   value);
    }
  }
#pragma unroll
  for (int run = 0; run < 2 * kCount / 8; ++run) {
    const int h = run % 2, first = run / 2 * 8;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = means[place(h, first + i)];
    if (rows[h] >= 0) *eight(view.out, rows[h], first) = pack_bf16x8(values);
  }
}

__device__ __forceinline__ float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

}  // namespace halfbyte::kernels::sm80
