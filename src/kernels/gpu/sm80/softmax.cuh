// The running softmax of unmasked attention, as far as it lies in a thread's registers, where `mma.sync` and `wgmma`
// leave their results alike. A thread holds two rows, h = 0 and 1.
//
// A logit is score * scale + offset. The offset is not the running maximum: it moves only when a weight would grow
// too large, so that most tiles need no exchange between threads and no rescaling.
#pragma once

#include "kernels/attention_recipe.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/quantized_attention.h"
#include "kernels/gpu/sm80/sums.cuh"

namespace halfbyte::kernels::sm80 {

/// Where a thread's `i`th value of row `h` lies in `Sums`.
__device__ constexpr int place(int h, int i) { return i / 2 * 4 + 2 * h + i % 2; }

/// What turns a row's int8 scores, times their keys' scales, into base-2 logits. It is above zero, so that a masked
/// score stays minus infinity.
__device__ __forceinline__ float quantized_row_scale(float q_scale, float score_scale) {
  return device_grow_amax(0x1p-60F, q_scale * score_scale) / kKeyScaleFactor;
}

/// Makes the scores of all keys from `keys` on minus infinity.
template <int kKeys>
__device__ __forceinline__ void keep_first_keys(Sums<float, kKeys>& scores, int keys) {
  const int valid = keys - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) scores[i] = i / 4 * 8 + i % 2 < valid ? scores[i] : -INFINITY;
}

/// The largest of a thread's scores in row `h`. With K's mean removed a row's largest logit is not negative, so the
/// search may start from 0. Floats then order as integers do, and Hopper compares three integers at once.
template <bool kIsCentred, int kKeys>
__device__ __forceinline__ float top_score(const Sums<float, kKeys>& scores, int h) {
  static_assert(kKeys == 64 || kKeys == 128, "the tree of comparisons is written out");
  const auto top = [&](float a, float b, float c) {
    return kIsCentred ? __int_as_float(__vimax3_s32(__float_as_int(a), __float_as_int(b), __float_as_int(c)))
                      : fmaxf(a, fmaxf(b, c));
  };
  const auto three = [&](int i) { return top(scores[place(h, i)], scores[place(h, i + 1)], scores[place(h, i + 2)]); };
  const auto nine = [&](int i) { return top(three(i), three(i + 3), three(i + 6)); };
  if constexpr (kKeys == 64) {
    const float last = scores[place(h, 15)];
    return top(nine(0), three(9), top(three(12), last, kIsCentred ? 0 : last));
  } else {
    const float last_five = top(three(27), scores[place(h, 30)], scores[place(h, 31)]);
    return top(top(nine(0), nine(9), nine(18)), last_five, kIsCentred ? 0 : last_five);
  }
}

/// A range gives the highest logit allowed, where a new offset puts a tile's peak, and `doublings`, which turns a
/// difference of logits into a power of two.
struct Bf16Range {
  static constexpr float kHighest = 16;
  static constexpr float kPeak = 0;
  __device__ static float from_doublings(float doublings) { return doublings; }
  __device__ static float doublings(float difference) { return difference; }
};

struct F16Range : Bf16Range {
  static constexpr float kHighest = 15;
};

/// The weights of `attention_recipe.h`. Logits are counted in units of the smallest f32, so the bits of one fused
/// multiply-add are the rounded byte.
struct E4m3Range {
  static constexpr float kUnit = 0x1p-149F;
  static constexpr float kHighest = kHighestByte * kUnit;
  static constexpr float kPeak = kPeakByte * kUnit;
  __device__ static float from_doublings(float doublings) { return doublings * kBytesPerDoubling * kUnit; }
  __device__ static float doublings(float difference) { return difference * 0x1p100F * (0x1p49F / kBytesPerDoubling); }
};

/// Shifts in the bytes of two such logits. A negative logit gives 0, and NaN gives E4M3's NaN.
__device__ __forceinline__ uint32_t push_bytes(uint32_t bytes, float2 logits) {
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
      : "+r"(bytes)
      : "r"(__float_as_int(logits.y)), "r"(__float_as_int(logits.x)));
  return bytes;
}

/// The weighted sums of values, and this thread's share of the weights' totals, under the present offsets.
template <class Range, int kChannels = kQuantizedHeadDim>
struct RunningSums {
  Sums<float, kChannels> sums{};
  float scales[2];
  float offsets[2] = {INFINITY, INFINITY};
  float totals[2] = {};

  /// The whole warp calls it for each tile, before the weights are computed. With `starts_anew` this tile alone sets
  /// the offsets, which may then rise.
  template <bool kIsCentred, class Scores>
  __device__ __forceinline__ void make_room_for(const Scores& scores, bool starts_anew = false) {
    const float peaks[] = {top_score<kIsCentred>(scores, 0) * scales[0], top_score<kIsCentred>(scores, 1) * scales[1]};
    if (!starts_anew &&
        __all_sync(0xFFFFFFFFU, peaks[0] + offsets[0] <= Range::kHighest && peaks[1] + offsets[1] <= Range::kHighest))
      return;
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float peak = reduce_lanes<Max>(peaks[h], 4);
      float offset = !starts_anew && peak + offsets[h] <= Range::kHighest ? offsets[h] : Range::kPeak - peak;
      if (starts_anew && offset > highest_offset(h)) offset = highest_offset(h);
      factors[h] = fast_exp2(Range::doublings(offset - offsets[h]));
      offsets[h] = offset;
      totals[h] *= factors[h];
    }
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }

  /// Register `i` of the first operands of 16-bit MMAs, four for each 16 keys. Adds its weights to the totals.
  template <DType kType = DType::bf16, class Scores>
  __device__ __forceinline__ uint32_t packed_weights(const Scores& scores, int i) {
    const float even = fast_exp2(logit(scores, 2 * i)), odd = fast_exp2(logit(scores, 2 * i + 1));
    totals[i % 2] += even + odd;
    return pack_halves<kType>(even, odd);
  }

  /// Likewise of E4M3 MMAs, four for each 32 keys in the order of `key_slot`. The totals are left to the caller.
  template <class Scores>
  __device__ __forceinline__ uint32_t e4m3_weights(const Scores& scores, int i) const {
    const int first = i / 2 * 8 + i % 2 * 2;
    const auto pair = [&](int index) { return make_float2(logit(scores, index), logit(scores, index + 1)); };
    return push_bytes(push_bytes(0, pair(first + 4)), pair(first));
  }

 private:
  /// It brings a row's total to 2^64. A higher one could overflow the sums, for weights that f32 would lose beside
  /// them. Every thread of the row must hold the whole total.
  __device__ __forceinline__ float highest_offset(int h) const {
    return offsets[h] + Range::from_doublings(64 - __log2f(totals[h]));
  }

  template <class Scores>
  __device__ __forceinline__ float logit(const Scores& scores, int index) const {
    return fmaf(scores[index], scales[index / 2 % 2], offsets[index / 2 % 2]);
  }
};

constexpr uint32_t kFourE4m3Ones = 0x38383838;

/// What turns a weighted mean of V's E4M3 codes back into one of V.
struct ValueScales {
  const float *means, *scales;
  const int64_t* code_sums;

  explicit ValueScales(const AttentionOperands& operands)
      : means(operands.v_range.means.data<float>()),
        scales(operands.v_range.scales.data<float>()),
        code_sums(operands.v_sums.data<int64_t>()) {}

  /// The factor and the term for column `col` of V.
  __device__ __forceinline__ float2 at(int col, int keys) const {
    const float scale = scales[col];
    return make_float2(scale, means[col] - static_cast<float>(code_sums[col]) * __fdividef(0x1p-9F, keys) * scale);
  }
};

}  // namespace halfbyte::kernels::sm80
