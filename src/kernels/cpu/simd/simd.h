// The functions of this folder, in the namespace of the instruction set that is being compiled.
#pragma once

#include "kernels/cpu/simd/codecs.h"

namespace halfbyte::kernels::cpu::HB_ISA {

// The members of `Routines`.
void prepare(const PrepareArgs& args, Range rows, float* scratch);
float find_amax(const PrepareArgs& args, Range rows, float* scratch);
void convert(const Rows& x, const Rows& out, int64_t cols, bool silu, Range rows);
void rotate_rows(const Rows& x, const Rows& out, int64_t cols, int64_t group, Range rows, float* scratch);
void add_residual(const ResidualArgs& args, Range rows);
void transform_heads(const HeadArgs& args, Range rows, float* scratch);
void pack_input(const PreparedRows& x, int64_t block_cols, const PackedInput& packed, Range rows);
void multiply(const CpuGemmArgs& args, Range rows, Range tiles);
void attend(const AttentionArgs& args, float* scratch);

/// `count` elements of f32, bf16, f16, E4M3, E5M2 or i8 as f32, then zeros up to a multiple of `kLanes`.
void widen(const void* source, DType dtype, int64_t count, float* values);
/// `MatrixView::unscaled` of one output in `cols`, then zeros up to a multiple of 32. `cols` begins at a multiple
/// of 16.
void widen_weights(const MatrixView& w, const Rows& codes, int64_t output, Range cols, float* values);
/// The INT8 values of packed integers in whole runs of 16 columns.
void unpack_weights(const MatrixView& w, int64_t output, Range cols, int8_t* values);
/// Rounds as `Int8Scale` does, and returns the scale. `count` is a multiple of `kLanes`.
float quantize_int8(const float* values, int64_t count, int8_t* codes);
/// `count` values rounded to f32 or bf16.
void narrow(const float* values, int64_t count, DType dtype, void* target);
/// 1 / sqrt(mean(values^2) + eps), summed in f64. Zeros follow the values up to a multiple of `kLanes`.
float inverse_rms(const float* values, int64_t count, float eps);
/// `rotate_groups` with the same bits, on `count` elements that are each `width` independent values.
void rotate(float* values, int64_t count, int64_t group, int64_t width);
/// One partition's rotation of up to `kLanes` contiguous rows, with the bits of `turn_pair`.
void rotate_pairs(const RotationArgs& args, int64_t partition, const float* x, int64_t rows, int64_t cols, float* out);

/// sums[m, n] = x[m, :depth] panel[:depth, n], plus the old sum if `accumulate`. A panel has `kTileRows` columns.
struct PanelGemm {
  const float* x;
  int64_t x_stride;
  const float* panel;
  int64_t panel_stride;
  int64_t depth;
  float* sums;
  int64_t sums_stride;
  bool accumulate;
};
void multiply_panel(const PanelGemm& gemm, int64_t rows);

/// The sums of some rows for one tile of outputs: [rows.size(), kTileRows].
struct TileSums {
  Range rows;
  int64_t first_output;
  float* sums;

  HB_HD float* row(int64_t index) const { return sums + (index - rows.begin) * kTileRows; }
};

/// Each adds x W^T, before global scales, to the tile.
void add_fp4_int8(const CpuGemmArgs& args, const TileSums& tile);
/// A recipe that rounds the weights again multiplies their new scales into `output_scales`.
void add_fp4_wide(const CpuGemmArgs& args, const TileSums& tile, float* output_scales);
void add_dense_int8(const CpuGemmArgs& args, const TileSums& tile, float* output_scales);
/// `codes` are those of `w`, at any stride.
void add_dense(const PackedInput& x, const MatrixView& w, const Rows& codes, const TileSums& tile);

/// Tiles that a GEMM of a few rows reads side by side. One core of Zen 3 gets 13 GB/s from one stream of memory,
/// with any prefetch distance, and 18 GB/s from four.
constexpr int64_t kMostStreams = 4;

/// Tiles with the same rows, at most `kDirectRows`. Both their outputs and their sums lie at equal distances.
struct Streams {
  TileSums tiles[kMostStreams];
  int64_t count;
  int64_t pitch;  ///< outputs from one tile to the next
};

/// The same sums as above. bf16 needs whole tiles and a multiple of 32 columns.
void stream_fp4_int8(const CpuGemmArgs& args, const Streams& streams);
void stream_bf16(const CpuGemmArgs& args, const Streams& streams);

}  // namespace halfbyte::kernels::cpu::HB_ISA
