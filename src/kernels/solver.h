// The operands of the calibrated quantiser's operations, and the rounding that all backends share. `ops/solver.h` has
// the formulas.
#pragma once

#include "core/tensor.h"
#include "formats/matrix_view.h"
#include "formats/nearest_e2m1.h"

namespace halfbyte {

/// base[i, j] + scale * row_scales[i] * x[rows[i], cols[j]]. All but x may be absent. Matrices are f32 or bf16.
struct Gather {
  Tensor x;
  Tensor rows{};        ///< i32; -1 stands for a row of zeros
  Tensor cols{};        ///< i32
  Tensor row_scales{};  ///< f32
  float scale = 1;
  Tensor base{};
  bool is_symmetric = false;  ///< x is f32 and square, and only its lower triangle is read
};

/// A few whole blocks of columns of some rows, in the order that the solver has given both. All matrices are f32.
struct Panel {
  static constexpr int kMostCols = 128;

  Format format;
  Tensor weights;  ///< [rows, cols], in units of the global scale
  Tensor carried;  ///< [rows, cols]: the errors of all later columns, times their part of L; absent for zeros
  Tensor factor;   ///< [cols, cols]: the panel's own part of L
  Tensor errors;   ///< [rows, cols]: receives the weights minus their rounded values
  /// i32: where each row and column belongs in the matrix. A block's columns all belong in one block.
  Tensor row_places;
  Tensor col_places;
  Tensor codes;  ///< of the whole matrix, as in `Fp4Rows`
  Tensor block_scales;
};

namespace kernels {

/// The scales that a block of `kBlock` weights tries. Under feedback it may pay to clip the largest weight, if its
/// input matters little, so they reach from 0.6 to 2.2 times amax / 6, and for MXFP4 from half the OCP's scale up.
template <int kBlock>
struct ScaleCandidates {
  static constexpr bool kIsNvfp4 = kBlock == kNvfp4Block;
  static constexpr int kCount = kIsNvfp4 ? 16 : 4;

  int first;

  HB_HD explicit ScaleCandidates(float amax)
      : first(kIsNvfp4 ? encode_e4m3(amax / kE2m1Max) - 6 : static_cast<int>(to_bits(amax) >> 23) - 3) {}

  /// Above E8M0's byte 252, code 6 would pass the range of f32.
  HB_HD uint8_t byte(int index) const {
    constexpr int kLargest = kIsNvfp4 ? 0x7E : 252;
    const int wanted = first + index;
    return static_cast<uint8_t>(wanted < 1 ? 1 : wanted > kLargest ? kLargest : wanted);
  }
  HB_HD float scale(int index) const { return kIsNvfp4 ? decode_e4m3(byte(index)) : decode_e8m0(byte(index)); }
};

/// One block of one row of a `Panel`.
template <int kBlock>
struct FeedbackBlock {
  const float* weights;
  const float* carried;
  const float* factor;  ///< at the block's first diagonal entry
  int64_t factor_stride;

  HB_HD ScaleCandidates<kBlock> candidates() const {
    float amax = 0;
    for (int j = 0; j < kBlock; ++j) {
      const float size = fabsf(weights[j] + carried[j] / factor[j * factor_stride + j]);
      amax = size > amax ? size : amax;
    }
    return ScaleCandidates<kBlock>(amax);
  }

  /// Rounds the columns from last to first, each so as to cancel the errors before it. Gives their E2M1 `levels`, and
  /// returns what they add to the loss.
  template <class Value>
  HB_HD Value round(Value scale, Value (&levels)[kBlock]) const {
    const Value inverse = 1.0F / scale;
    Value sums[kBlock];
    Value loss{};
    for (int j = 0; j < kBlock; ++j) sums[j] = Value{} + carried[j];
#if defined(__CUDACC__) || defined(__HIPCC__)
#pragma unroll
#else
#pragma GCC unroll 32
#endif
    for (int j = kBlock - 1; j >= 0; --j) {
      const float* line = factor + j * factor_stride;
      levels[j] = nearest_e2m1((sums[j] * (1 / line[j]) + weights[j]) * inverse);
      const Value error = weights[j] - levels[j] * scale;
      const Value left = sums[j] + error * line[j];
      loss += left * left;
      for (int i = 0; i < j; ++i) sums[i] += error * line[i];
    }
    return loss;
  }
};

/// Writes a rounded block to its place in one row of the matrix.
template <int kBlock>
HB_HD void store_block(const float (&levels)[kBlock], uint8_t scale, const int32_t* col_places, uint8_t* codes,
                       uint8_t* block_scales) {
  const int block = col_places[0] / kBlock;
  block_scales[block] = scale;
  for (int pair = 0; pair < kBlock / 2; ++pair) codes[block * (kBlock / 2) + pair] = 0;
  for (int j = 0; j < kBlock; ++j)
    codes[col_places[j] / 2] |= static_cast<uint8_t>(encode_e2m1(levels[j]) << (col_places[j] % 2 * 4));
}

}  // namespace kernels
}  // namespace halfbyte
