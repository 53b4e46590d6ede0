// A few neighbouring values of a row in a thread's registers: four where sizes and addresses allow, and else one.
#pragma once

#include <initializer_list>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

constexpr int kLongRun = 4;

inline bool takes_long_runs(int64_t width, std::initializer_list<const Tensor*> tensors) {
  for (const Tensor* tensor : tensors) {
    if (!is_aligned(*tensor)) return false;
  }
  return width % kLongRun == 0;
}

template <int kLength>
struct Run {
  float values[kLength] = {};

  Run() = default;
  __device__ __forceinline__ Run(const Rows& rows, int64_t row, int64_t col) {
    if constexpr (kLength == 1) {
      values[0] = rows.load(row, col);
    } else if (rows.is_bf16) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(rows.at<uint16_t>(row, col));
      values[0] = low_bf16(pairs.x), values[1] = high_bf16(pairs.x);
      values[2] = low_bf16(pairs.y), values[3] = high_bf16(pairs.y);
    } else {
      *this = Run(rows.at<float>(row, col));
    }
  }
  __device__ __forceinline__ explicit Run(const float* address) {
    if constexpr (kLength == 1) {
      values[0] = *address;
    } else {
      const float4 four = *reinterpret_cast<const float4*>(address);
      values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }
  }

  __device__ __forceinline__ void store(const Rows& rows, int64_t row, int64_t col) const {
    if constexpr (kLength == 1) {
      rows.store(row, col, values[0]);
    } else if (rows.is_bf16) {
      *reinterpret_cast<uint2*>(rows.at<uint16_t>(row, col)) =
          make_uint2(pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]));
    } else {
      *reinterpret_cast<float4*>(rows.at<float>(row, col)) = make_float4(values[0], values[1], values[2], values[3]);
    }
  }

  __device__ __forceinline__ void add(float weight, const Run& other) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = fmaf(weight, other.values[i], values[i]);
  }
  /// `sum` plus the dot product.
  __device__ __forceinline__ float dot(const Run& other, float sum) const {
#pragma unroll
    for (int i = 0; i < kLength; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }
};

}  // namespace halfbyte::kernels
