// The f32 product of rows and a panel that stays in the first-level cache. Bound by the multiply-add units.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

template <int kRows>
HB_HD void multiply_rows(const PanelProduct& product, int64_t first_row) {
  const float* x = product.x + first_row * product.x_stride;
  Floats sums[kRows][kTileVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < product.depth; ++k) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      const Floats weights = in_register(load(product.panel + k * product.panel_stride + v * kLanes));
      HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
        sums[r][v] = mul_add(splat(x[r * product.x_stride + k]), weights, sums[r][v]);
      }
    }
  }
  HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      float* target = product.sums + (first_row + r) * product.sums_stride + v * kLanes;
      store(product.accumulate ? load(target) + sums[r][v] : sums[r][v], target);
    }
  }
}

}  // namespace

void multiply_panel(const PanelProduct& product, int64_t rows) {
  for_each_row_group<kPanelRows>({0, rows}, [product]<int kRows>(int64_t row) { multiply_rows<kRows>(product, row); });
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
