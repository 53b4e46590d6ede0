#include "kernels/cpu/cpu.h"
#include "kernels/reference/round_panel.h"

namespace halfbyte::kernels::cpu {

void Cpu::multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  // `linear` takes dense codes at any stride.
  const QuantMatrix w{
      .rows = b.rows(), .cols = b.cols(), .codes = b, .global_scales = ctx.empty({b.rows()}, DType::f32)};
  std::fill_n(w.global_scales.data<float>(), w.rows, 1.0F);
  linear(ctx, {{Recipe::wide, a.dtype(), a.rows(), a.cols(), a}, w, {}, sums});
}

void Cpu::round_panel(Context& ctx, const Panel& panel) const { reference::round_rows<FourFloats>(ctx, panel); }

}  // namespace halfbyte::kernels::cpu
