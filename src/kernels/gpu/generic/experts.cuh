#pragma once

#include "kernels/experts.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

/// An `ExpertGemm` as kernels see it. Block y takes piece y, and block z matrix z of the piece's expert.
struct ExpertGemmView {
  Rows x;
  const float* x_scales;
  const int32_t* pairs;
  const ExpertPiece* pieces;
  const MatrixView* views;
  const float* biases;
  int parts, pairs_per_row, outputs;
  Rows out;

  ExpertGemmView(const ExpertGemm& gemm, const DenseOperand& wide)
      : x(wide.values),
        x_scales(wide.scales.data<float>()),
        pairs(gemm.groups.pairs.data<int32_t>()),
        pieces(gemm.groups.pieces.data<ExpertPiece>()),
        views(gemm.w.views.data<MatrixView>()),
        biases(gemm.w.biases.data<float>()),
        parts(static_cast<int>(gemm.w.parts)),
        pairs_per_row(static_cast<int>(gemm.pairs_per_row())),
        outputs(static_cast<int>(gemm.w.rows)),
        out(gemm.out) {}

  __device__ const MatrixView& matrix(const ExpertPiece& piece) const {
    return views[piece.expert * parts + blockIdx.z];
  }
  /// `col` counts the outputs of all parts.
  __device__ float bias(int expert, int64_t col) const {
    return biases != nullptr ? biases[int64_t{expert} * parts * outputs + col] : 0;
  }
  /// `sum` is of the unscaled operands.
  __device__ void store(const MatrixView& w, int pair, int64_t output, float sum) const {
    const float x_scale = x_scales != nullptr ? x_scales[pair / pairs_per_row] : 1;
    const int64_t col = blockIdx.z * w.rows + output;
    out.store(pair, col, sum * x_scale * w.global_scales[output] + bias(pieces[blockIdx.y].expert, col));
  }
};

}  // namespace halfbyte::kernels
