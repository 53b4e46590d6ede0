#pragma once

#include <type_traits>

#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels::sm80 {

/// A thread's part of a warp's 16 rows of an MMA's result. With g = lane / 4 and t = lane % 4, value 4j + 2h + e lies
/// in row g + 8h and column 8j + 2t + e.
template <class Number, int kCols>
struct Sums {
  static constexpr int kSize = kCols / 2;
  Number values[kSize];

  __device__ __forceinline__ Number& operator[](int index) { return values[index]; }
  __device__ __forceinline__ Number operator[](int index) const { return values[index]; }

  /// Columns 8j to 8j + 7, as one `mma.sync` takes them.
  __device__ __forceinline__ auto& eight(int j) { return reinterpret_cast<Number(&)[4]>(values[4 * j]); }

  /// Keeps the compiler from moving a use of these registers across the start or the end of an asynchronous MMA.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (std::is_integral_v<Number>) {
        asm volatile("" : "+r"(values[i])::"memory");
      } else {
        asm volatile("" : "+f"(values[i])::"memory");
      }
    }
  }
};

}  // namespace halfbyte::kernels::sm80
