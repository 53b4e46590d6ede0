// The running softmax of a maths warpgroup, with the sum of weighted values that it normalises. A thread holds two
// rows, h = 0 and 1. Both kinds are used alike. For each tile: `make_room_for` its scores, `weigh` them,
// `start_values`, and `end_values` once those MMAs have ended. After each window `end_window`, and at last `finish`.
//
// A logit is score * scale + offset. The offset is not the running maximum: it moves only when a weight would grow
// too large, so that most tiles need no exchange between threads and no rescaling.
#pragma once

#include "kernels/attention_recipe.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

using Scores = Sums<float, kKeyTile>;

/// Where a thread's `i`th value of row `h` lies in `Sums`.
__device__ constexpr int place(int h, int i) { return i / 2 * 4 + 2 * h + i % 2; }

/// The largest of a thread's scores in row `h`. With K's mean removed a row's largest logit is not negative, so the
/// search may start from 0. Floats then order as integers do, and Hopper compares three integers at once.
template <bool kIsCentred>
__device__ __forceinline__ float top_score(const Scores& scores, int h) {
  const auto top = [&](float a, float b, float c) {
    return kIsCentred ? __int_as_float(__vimax3_s32(__float_as_int(a), __float_as_int(b), __float_as_int(c)))
                      : fmaxf(a, fmaxf(b, c));
  };
  const auto three = [&](int i) { return top(scores[place(h, i)], scores[place(h, i + 1)], scores[place(h, i + 2)]); };
  const auto nine = [&](int i) { return top(three(i), three(i + 3), three(i + 6)); };
  const float last_five = top(three(27), scores[place(h, 30)], scores[place(h, 31)]);
  return top(top(nine(0), nine(9), nine(18)), last_five, kIsCentred ? 0 : last_five);
}

/// What the two kinds share. `Range` gives the highest logit allowed, where a new offset puts a tile's peak, and
/// `doublings`, which turns a difference of logits into a power of two.
template <class Range, int kChannels = kHeadDim>
struct RunningSums {
  Sums<float, kChannels> sums{};
  float scales[2];
  float offsets[2] = {INFINITY, INFINITY};
  float totals[2] = {};

  template <bool kIsCentred>
  __device__ __forceinline__ void make_room_for(const Scores& scores) {
    const float peaks[] = {top_score<kIsCentred>(scores, 0) * scales[0], top_score<kIsCentred>(scores, 1) * scales[1]};
    if (__all_sync(0xFFFFFFFFU, peaks[0] + offsets[0] <= Range::kHighest && peaks[1] + offsets[1] <= Range::kHighest))
      return;
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float peak = reduce_lanes<Max>(peaks[h], 4);
      const float offset = peak + offsets[h] <= Range::kHighest ? offsets[h] : Range::kPeak - peak;
      factors[h] = fast_exp2(Range::doublings(offset - offsets[h]));
      offsets[h] = offset;
      totals[h] *= factors[h];
    }
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }

  __device__ __forceinline__ float logit(const Scores& scores, int index) const {
    return fmaf(scores[index], scales[index / 2 % 2], offsets[index / 2 % 2]);
  }
};

template <bool kIsCentred, int kChannels = kHeadDim>
class Bf16Softmax {
 public:
  static constexpr int kSteps = kKeyTile / 16;
  static constexpr bool kHasWindows = false;

  struct Storage {
    __device__ void init() {}
  };

  __device__ Bf16Softmax(Storage& /*storage*/, float first_scale, float second_scale)
      : state_{.scales = {first_scale, second_scale}} {}

  __device__ __forceinline__ void make_room_for(const Scores& scores) {
    state_.template make_room_for<kIsCentred>(scores);
  }

  __device__ __forceinline__ void weigh(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < scores.kSize; i += 2) {
      const float even = fast_exp2(state_.logit(scores, i)), odd = fast_exp2(state_.logit(scores, i + 1));
      state_.totals[i / 2 % 2] += even + odd;
      weights_[i / 8][i / 2 % 4] = pack_bf16(even, odd);
    }
  }

  /// `values` are [key][channel], in boxes of 64 channels.
  __device__ __forceinline__ void start_values(const Box<kKeyTile>* values) {
    const uint64_t v = describe(values, sizeof *values);
    state_.sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      mma_bf16_transposed(state_.sums, weights_[step], advance(v, step * 16 * kBoxBytes), true);
    commit_mmas();
  }

  __device__ __forceinline__ void end_values() { state_.sums.pin(); }
  __device__ __forceinline__ void end_window() {}

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int h = 0; h < 2; ++h) inverse_totals_[h] = 1 / reduce_lanes<Sum>(state_.totals[h], 4);
  }

  __device__ __forceinline__ float output(int h, int i) const { return state_.sums[place(h, i)] * inverse_totals_[h]; }
  __device__ __forceinline__ float log2_sum(int h) const { return -log2f(inverse_totals_[h]) - state_.offsets[h]; }

 private:
  struct Range {
    static constexpr float kHighest = 16;
    static constexpr float kPeak = 0;
    __device__ static float doublings(float difference) { return difference; }
  };

  RunningSums<Range, kChannels> state_;
  uint32_t weights_[kSteps][4];
  float inverse_totals_[2];
};

/// The weights of `attention_recipe.h`. Logits are counted in units of the smallest f32, so the bits of one fused
/// multiply-add are the rounded byte. A narrow MMA with a matrix of ones sums the weights.
template <int kThreads>
class E4m3Softmax {
 public:
  static constexpr int kSteps = kKeyTile / 32;
  static constexpr bool kHasWindows = true;

  /// It must start on a multiple of 1024 bytes.
  struct Storage {
    Box<8> ones;
    float4 sums[kHeadDim / 8][kThreads];  ///< of the windows that have ended
    float2 offset_and_total[2][kThreads];

    /// The whole block calls this before any MMA.
    __device__ void init() {
      constexpr uint32_t kOnes = 0x38383838;
      if (threadIdx.x < 64) ones.pieces[threadIdx.x / 8][threadIdx.x % 8] = make_uint4(kOnes, kOnes, kOnes, kOnes);
      publish_to_tma();
    }
  };

  __device__ E4m3Softmax(Storage& storage, float first_scale, float second_scale)
      : storage_(storage),
        state_{.scales = {first_scale * kBytesPerDoubling * kUnit, second_scale * kBytesPerDoubling * kUnit}} {
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) storage.sums[j][threadIdx.x] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) storage.offset_and_total[h][threadIdx.x] = make_float2(INFINITY, 0);
  }

  __device__ __forceinline__ void make_room_for(const Scores& scores) { state_.template make_room_for<true>(scores); }

  __device__ __forceinline__ void weigh(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < scores.kSize / 4; ++i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      weights_[i / 4][i % 4] = push_bytes(push_bytes(0, scores, first + 4), scores, first);
    }
  }

  /// `values` are [channel][`key_slot`].
  __device__ __forceinline__ void start_values(const Box<kKeyTile>* values) {
    const uint64_t v = describe(values);
    state_.sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) mma_e4m3(state_.sums, weights_[step], advance(v, step * 32), true);
      // A sum of positive terms would lose most in the short accumulator, so it starts anew with every tile.
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      mma_e4m3(tile_totals_, weights_[step], describe(&storage_.ones), step > 0);
    commit_mmas();
  }

  __device__ __forceinline__ void end_values() {
    state_.sums.pin();
    tile_totals_.pin();
#pragma unroll
    for (int h = 0; h < 2; ++h) state_.totals[h] += tile_totals_[place(h, 0)];
  }

  __device__ __forceinline__ void end_window() {
    join_windows();
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) {
      storage_.sums[j][threadIdx.x] =
          make_float4(state_.sums[4 * j], state_.sums[4 * j + 1], state_.sums[4 * j + 2], state_.sums[4 * j + 3]);
    }
    // The infinite offsets make the next tile multiply the sums and totals by zero.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      storage_.offset_and_total[h][threadIdx.x] = make_float2(state_.offsets[h], state_.totals[h]);
      state_.offsets[h] = INFINITY;
    }
  }

  __device__ __forceinline__ void finish() {
    join_windows();
#pragma unroll
    for (int h = 0; h < 2; ++h) inverse_totals_[h] = 1 / state_.totals[h];
  }

  __device__ __forceinline__ float output(int h, int i) const { return state_.sums[place(h, i)] * inverse_totals_[h]; }

 private:
  static constexpr float kUnit = 0x1p-149F;

  struct Range {
    static constexpr float kHighest = kHighestByte * kUnit;
    static constexpr float kPeak = kPeakByte * kUnit;
    __device__ static float doublings(float difference) {
      return difference * 0x1p100F * (0x1p49F / kBytesPerDoubling);
    }
  };

  /// Shifts in the bytes of scores `index` and `index` + 1. A negative logit gives 0, and NaN gives E4M3's NaN.
  __device__ __forceinline__ uint32_t push_bytes(uint32_t bytes, const Scores& scores, int index) const {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
        : "+r"(bytes)
        : "r"(__float_as_int(state_.logit(scores, index + 1))), "r"(__float_as_int(state_.logit(scores, index))));
    return bytes;
  }

  /// Adds the stored windows to the one in registers, under the lower of their offsets.
  __device__ __forceinline__ void join_windows() {
    float own[2], stored[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float2 earlier = storage_.offset_and_total[h][threadIdx.x];
      const float offset = fminf(earlier.x, state_.offsets[h]);
      own[h] = fast_exp2(Range::doublings(offset - state_.offsets[h]));
      stored[h] = fast_exp2(Range::doublings(offset - earlier.x));
      state_.offsets[h] = offset;
      state_.totals[h] = fmaf(state_.totals[h], own[h], earlier.y * stored[h]);
    }
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) {
      const float4 four = storage_.sums[j][threadIdx.x];
      const float earlier[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        state_.sums[4 * j + i] = fmaf(state_.sums[4 * j + i], own[i / 2], earlier[i] * stored[i / 2]);
    }
  }

  Storage& storage_;
  RunningSums<Range> state_;
  uint32_t weights_[kSteps][4];
  Sums<float, 8> tile_totals_;
  float inverse_totals_[2];
};

}  // namespace halfbyte::kernels::sm90
