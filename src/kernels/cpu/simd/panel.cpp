// The f32 GEMM of rows and a panel that stays in the first-level cache. Bound by the multiply-add units.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

template <int kRows>
HB_HD void multiply_rows(const PanelGemm& gemm, int64_t first_row) {
  const float* x = gemm.x + first_row * gemm.x_stride;
  Floats sums[kRows][kTileVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < gemm.depth; ++k) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      const Floats weights = in_register(load(gemm.panel + k * gemm.panel_stride + v * kLanes));
      HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
        sums[r][v] = mul_add(splat(x[r * gemm.x_stride + k]), weights, sums[r][v]);
      }
    }
  }
  HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      float* target = gemm.sums + (first_row + r) * gemm.sums_stride + v * kLanes;
      store(gemm.accumulate ? load(target) + sums[r][v] : sums[r][v], target);
    }
  }
}

}  // namespace

void multiply_panel(const PanelGemm& gemm, int64_t rows) {
  for_each_row_group<kPanelRows>({0, rows}, [gemm]<int kRows>(int64_t row) { multiply_rows<kRows>(gemm, row); });
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
