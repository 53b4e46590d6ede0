// Logits as integers that sort with their ids, and a block's share of a row of them.
#pragma once

#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels::ranks {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kPerThread = 16;
constexpr int kPartTokens = kThreads * kPerThread;

using Wide = unsigned long long;
/// A value's `key_of` above the complement of its id, so that the largest rank is the choice. 0 is none.
using Rank = Wide;
constexpr Rank kNotFinite = ~Rank{0};

/// Sorts as the value does.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = value == 0 ? 0 : to_bits(value);
  return value < 0 ? ~bits : bits | 0x80000000U;
}
__device__ __forceinline__ Rank rank_of(float value, int id) {
  return Rank{key_of(value)} << 32 | static_cast<uint32_t>(~id);
}
__device__ __forceinline__ float value_of(Rank rank) {
  const auto key = static_cast<uint32_t>(rank >> 32);
  return from_bits(key >> 31 != 0 ? key & 0x7FFFFFFFU : ~key);
}
__device__ __forceinline__ int id_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

struct Larger {
  template <class Value>
  __device__ __forceinline__ Value operator()(Value a, Value b) const {
    return a < b ? b : a;
  }
};
struct Plus {
  template <class Value>
  __device__ __forceinline__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

template <class Combine, class Value>
__device__ __forceinline__ Value over_block(Value value) {
  __shared__ Value shares[kWarps];
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) value = Combine{}(value, shuffle_xor(value, mask));
  if (threadIdx.x % kWarpSize == 0) shares[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = shares[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = Combine{}(value, shares[warp]);
  __syncthreads();
  return value;
}

/// A thread's share of one part. Beyond the vocabulary it holds minus infinity.
struct Share {
  int first;
  float logits[kPerThread];

  __device__ __forceinline__ Share(const float* row, int part, int vocabulary)
      : first(part * kPartTokens + static_cast<int>(threadIdx.x)) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) logits[i] = id(i) < vocabulary ? row[id(i)] : -INFINITY;
  }

  __device__ __forceinline__ int id(int i) const { return first + i * kThreads; }

  __device__ __forceinline__ bool is_finite(int vocabulary) const {
    bool are_all = true;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) are_all &= id(i) >= vocabulary || isfinite(logits[i]);
    return are_all;
  }

  __device__ __forceinline__ Rank best_below(Rank limit) const {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const Rank rank = rank_of(logits[i], id(i));
      if (rank < limit && rank > best) best = rank;
    }
    return best;
  }
};

}  // namespace halfbyte::kernels::ranks
