// The running softmax of a maths warpgroup, with the sum of weighted values that it normalises. A thread holds two
// rows, h = 0 and 1. Both kinds are used alike. For each tile: `make_room_for` its scores, `weigh` them,
// `start_values`, and `end_values` once those MMAs have ended. After each window `end_window`, and at last `finish`.
#pragma once

#include "kernels/gpu/sm80/softmax.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

using Scores = Sums<float, kKeyTile>;

using sm80::place;

template <bool kIsCentred, int kChannels = kHeadDim, DType kType = DType::bf16>
class HalvesSoftmax {
 public:
  static constexpr int kSteps = kKeyTile / 16;
  static constexpr bool kHasWindows = false;

  struct Storage {
    __device__ void init() {}
  };

  __device__ HalvesSoftmax(Storage& /*storage*/, float first_scale, float second_scale)
      : state_{.scales = {first_scale, second_scale}} {}

  __device__ __forceinline__ void make_room_for(const Scores& scores) {
    state_.template make_room_for<kIsCentred>(scores);
  }

  __device__ __forceinline__ void weigh(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) weights_[i / 4][i % 4] = state_.template packed_weights<kType>(scores, i);
  }

  /// `values` are [key][channel], in boxes of 64 channels.
  __device__ __forceinline__ void start_values(const Box<kKeyTile>* values) {
    const uint64_t v = describe(values, sizeof *values);
    state_.sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kType == DType::f16) {
        mma_f16_transposed(state_.sums, weights_[step], advance(v, step * 16 * kBoxBytes), true);
      } else {
        mma_bf16_transposed(state_.sums, weights_[step], advance(v, step * 16 * kBoxBytes), true);
      }
    }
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
  sm80::RunningSums<std::conditional_t<kType == DType::f16, sm80::F16Range, sm80::Bf16Range>, kChannels> state_;
  uint32_t weights_[kSteps][4];
  float inverse_totals_[2];
};

/// The weights of `attention_recipe.h`. A narrow MMA with a matrix of ones sums them.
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
      constexpr uint32_t kOnes = sm80::kFourE4m3Ones;
      if (threadIdx.x < 64) ones.pieces[threadIdx.x / 8][threadIdx.x % 8] = make_uint4(kOnes, kOnes, kOnes, kOnes);
      publish_to_tma();
    }
  };

  __device__ E4m3Softmax(Storage& storage, float first_scale, float second_scale)
      : storage_(storage), state_{.scales = {Range::from_doublings(first_scale), Range::from_doublings(second_scale)}} {
#pragma unroll
    for (int j = 0; j < kHeadDim / 8; ++j) storage.sums[j][threadIdx.x] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) storage.offset_and_total[h][threadIdx.x] = make_float2(INFINITY, 0);
  }

  __device__ __forceinline__ void make_room_for(const Scores& scores) { state_.template make_room_for<true>(scores); }

  __device__ __forceinline__ void weigh(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) weights_[i / 4][i % 4] = state_.e4m3_weights(scores, i);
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
  using Range = sm80::E4m3Range;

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
  sm80::RunningSums<Range> state_;
  uint32_t weights_[kSteps][4];
  Sums<float, 8> tile_totals_;
  float inverse_totals_[2];
};

}  // namespace halfbyte::kernels::sm90
