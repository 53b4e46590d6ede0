#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "core/thread_pool.h"
#include "formats/matrix_view.h"
#include "formats/pair_rotation.h"

namespace halfbyte {

std::string_view name_of(Format format);

/// FP4 in the order that most files use.
struct Fp4Rows {
  Format format = Format::nvfp4;
  Tensor codes;          ///< u8 [rows, cols / 2], the even column in the low nibble
  Tensor block_scales;   ///< one-byte elements [rows, cols / block]: E4M3 for NVFP4, E8M0 for MXFP4
  Tensor global_scales;  ///< f32 [rows]; all 1 for MXFP4
};

/// A weight matrix [rows, cols] in any format, whoever wrote its file:
///
///   W[n, k] = code[n, k] * (block_scale[n, k / block_cols] * global_scales[n]),  then `rotation_group`, if set.
///
/// Each row has its own global scale, so joining matrices never rounds a weight. `matrix_view.h` has the layout.
struct QuantMatrix {
  Format format = Format::dense;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t block_cols = 0;      ///< 0 without block scales
  int64_t rotation_group = 0;  ///< ConvRot: the true rows are `rotate_groups` of the stored ones
  /// FP4: i32 tiles. Packed integers: u8 [rows, bytes]. Else [rows, cols] of e4m3, e5m2, i8, bf16, f16 or f32
  Tensor codes{};
  /// FP4: u8 tiles. Else [rows, blocks], or absent: bytes for MXFP8, f32 for FP8, and e4m3 or f32 for packed integers
  Tensor block_scales{};
  Tensor global_scales{};  ///< f32 [rows]
  Tensor e4m3_units{};     ///< FP4: f32 [rows], a power of two that brings the row's largest weight just under 448
  Tensor codebooks{};      ///< int4: f32 [rows, 16]

  /// Shares `weights`, a contiguous matrix of bf16, f16 or f32.
  static QuantMatrix dense(const Tensor& weights);
  /// FP8, MXFP8 or INT8, sharing the tensors; `block_scales` is absent when `block_cols` is 0.
  static QuantMatrix eight_bit(Format format, const Tensor& codes, const Tensor& global_scales,
                               const Tensor& block_scales = {}, int64_t block_cols = 0);
  /// int4 or int6, likewise.
  static QuantMatrix packed_int(Format format, const Tensor& codes, const Tensor& global_scales,
                                const Tensor& block_scales, const Tensor& codebooks);
  /// Packed integers on the host as INT8, with the same values.
  QuantMatrix as_int8(ThreadPool& threads) const;
  /// Copies host rows into tiles. `unpack` gives the same bytes back.
  static QuantMatrix pack(const Fp4Rows& source, ThreadPool& threads);
  Fp4Rows unpack(ThreadPool& threads) const;

  MatrixView view() const;
  Device device() const { return codes.device(); }
  int64_t bytes() const;
  /// Every tensor that is present, for moving a matrix piece by piece.
  std::vector<Tensor*> tensors();
  QuantMatrix to(Device device) const;
  /// A view. For FP4, `begin` is a multiple of `kTileRows`.
  QuantMatrix slice_rows(int64_t begin, int64_t end) const;

  /// One row of W in f32, with any rotation undone. The matrix is on the host.
  void dequantize_row(int64_t row, float* values) const;
  /// W as a host f32 tensor.
  Tensor dequantize(ThreadPool& threads) const;
};

/// True if the two differ in nothing but their rows.
bool can_join(const QuantMatrix& a, const QuantMatrix& b);

/// Rows `begin` to `end` of `matrix`.
struct RowRange {
  const QuantMatrix* matrix;
  int64_t begin;
  int64_t end;
};

/// A new host matrix of the given rows in order, with every code and scale kept: joins, splits and reorders.
QuantMatrix gather_rows(const std::vector<RowRange>& ranges, ThreadPool& threads);

/// All that a checkpoint holds for one linear layer: y = rotation(x * pre_quant_scale) W^T + bias.
struct LinearWeights {
  QuantMatrix matrix;
  Tensor bias{};                ///< f32 [rows], or absent
  Tensor pre_quant_scale{};     ///< f32 [cols], or absent
  float input_scale = 0;        ///< multiplier of quantised activations, fixed at calibration; 0 if none is stored
  bool full_precision = false;  ///< the input is never quantised
  PairRotation rotation{};      ///< ParoQuant; no layer has both this and `pre_quant_scale`
};

}  // namespace halfbyte
